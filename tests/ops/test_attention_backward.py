"""Attention's backward pass and dropout, beyond the accuracy of plain gradients."""

import subprocess
import sys

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import te_softmax
from support import reference
from support.problems import PROBLEMS
from te_softmax import attention, packed_attention

DROPPED = [
    *("plain", "causal", "window", "everything", "size-256", "odd-size", "hidden-tiles"),
    *("hidden-tiles-few", "bias-per-key", "packed", "packed-cross", "packed-odd-size"),
]


def problem(name, device, dtype):
    problem = PROBLEMS[f"attention-{name}"]
    inputs = [t.to(device) for t in problem.inputs(dtype)]
    return problem, inputs, torch.randn_like(problem.function(te_softmax)(*inputs))


def seeded(function, seed=5):
    def call(*inputs):
        torch.manual_seed(seed)
        return function(*inputs)

    return call


def assert_same(actual, wanted):
    for a, b in zip(actual, wanted, strict=True):
        reference.assert_same_bits(a, b)


def kept_weights(q, k, *offsets, p):
    """With equal scores and the identity for values, the result is the weights after dropout."""
    axis = 0 if offsets else 2
    eye = torch.eye(k.shape[axis], device=q.device)
    v = (eye[:, None] if offsets else eye).expand(*k.shape[:-1], -1)
    zeros = [torch.zeros(*t.shape[:-1], 1, device=q.device) for t in (q, k)]
    operator = packed_attention if offsets else attention
    return torch.cat(
        [
            seeded(lambda part=part: operator(*zeros, part, *offsets, dropout_p=p))() != 0
            for part in v.split(512, -1)
        ],
        -1,
    )


@pytest.mark.parametrize("name", DROPPED)
def test_dropout_is_drawn_again_in_backward(name, device, dtype):
    case, inputs, incoming = problem(name, device, dtype)
    offsets = inputs[3:] if case.operator == "packed_attention" else ()
    factors = kept_weights(*inputs[:2], *offsets, p=0.25).double() / 0.75
    ours = seeded(case.function(te_softmax, dropout_p=0.25))
    plain = case.function(reference, dropout_factors=factors)
    reference.assert_trains_accurately(ours, plain, inputs, incoming)


@pytest.mark.parametrize("p", [0.1, 0.5])
def test_dropout_rate_and_independence(p, device):
    x = torch.zeros(3, 4, 512, 1, device=device)
    noise = (kept_weights(x, x, p=p).double() - (1 - p)) / (p * (1 - p)) ** 0.5
    assert noise.mean().abs() < 5 / noise.numel() ** 0.5
    for axis, shifts in enumerate([(1,), (1,), (1, 8, 16), (1, 2, 8, 16)]):
        for shift in shifts:
            assert (noise * noise.roll(shift, axis)).mean().abs() < 5 / noise.numel() ** 0.5
    assert (noise * noise.mT).triu(1).mean().abs() < 5 / noise.numel() ** 0.5
    assert noise.view(-1, 16, 32, 16).mean((0, 2)).abs().max() < 5 * 16 / noise.numel() ** 0.5


def test_packed_sequences_draw_as_padded_ones_do(device):
    x, offsets = torch.zeros(2, 3, 40, 1, device=device), torch.tensor([0, 25, 65], device=device)
    tokens = x.new_zeros(65, 3, 1)
    padded, packed = kept_weights(x, x, p=0.5), kept_weights(tokens, tokens, offsets, p=0.5)
    assert torch.equal(packed[:25, :, :25].transpose(0, 1), padded[0, :, :25, :25])
    assert torch.equal(packed[25:, :, 25:].transpose(0, 1), padded[1])


def test_everything_dropped(device, dtype):
    case, inputs, incoming = problem("everything", device, dtype)
    for t in reference.differentiated(case.function(te_softmax, dropout_p=1.0), inputs, incoming):
        assert not t.any()


@pytest.mark.parametrize("name", ["padded", "packed"])
def test_dropout_follows_the_seed_and_repeats_under_checkpointing(name, device):
    case, inputs, incoming = problem(name, device, torch.bfloat16)
    function = case.function(te_softmax, dropout_p=0.3)
    wanted = reference.differentiated(seeded(function), inputs, incoming)
    assert not torch.equal(function(*inputs), wanted[0])
    checkpointed = seeded(lambda *inputs: checkpoint(function, *inputs, use_reentrant=False))
    assert_same(reference.differentiated(checkpointed, inputs, incoming), wanted)


@pytest.mark.gpu
@pytest.mark.parametrize("packed", [False, True])
def test_cuda_graph_draws_afresh(packed, dtype):
    """With the identity for values, the result shows the weights that v's gradient must use."""
    q, k, incoming = torch.randn(3, 1, 1, 64, 64, device="cuda", dtype=dtype)
    v = torch.eye(64, device="cuda", dtype=dtype).view_as(q).requires_grad_()
    offsets, graph = torch.tensor([0, 64], device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        if packed:
            tokens = (t.view(64, 1, 64) for t in (q, k, v))
            out = packed_attention(*tokens, offsets, dropout_p=0.5).view_as(q)
        else:
            out = attention(q, k, v, q[:, :, :1] < 9, dropout_p=0.5)
        (grad,) = torch.autograd.grad(out, v, incoming)
    masks = []
    for _ in range(2):
        graph.replay()
        masks.append(out != 0)
        wanted = out.detach().double().mT @ incoming.double()
        assert (grad - wanted).abs().max() <= 16 * torch.finfo(dtype).eps * wanted.abs().max()
    assert not torch.equal(*masks)


@pytest.mark.gpu
@pytest.mark.parametrize("dropout_p", [0.0, 0.2])
@pytest.mark.parametrize("half", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize(
    "name",
    [
        *("plain", "causal", "padded", "more-queries", "top-left", "window", "size-256"),
        *("hidden-tiles", "hidden-tiles-128", "packed", "packed-causal", "packed-cross"),
    ],
)
def test_many_heads_give_the_same_bits(name, half, dropout_p):
    """A problem that fills the GPU gets larger blocks than the small ones of the other tests."""
    case, inputs, incoming = problem(name, "cuda", half)
    function = seeded(case.function(te_softmax, dropout_p=dropout_p))
    wanted = reference.differentiated(function, inputs, incoming)
    copies = 2 * torch.cuda.get_device_properties().multi_processor_count
    *many, incoming = (torch.cat([t] * copies, 1) for t in (*inputs[:3], incoming))
    actual = reference.differentiated(function, [*many, *inputs[3:]], incoming)
    for a, b in zip(actual, wanted, strict=True):
        # Dropout numbers the heads through the batch, so only the first sequence draws alike.
        first = slice(None)
        if dropout_p:
            first = slice(1 if a.dim() == 4 else min(case.sequences[0]))
        reference.assert_same_bits(a[first, : b.shape[1]], b[first])


@pytest.fixture
def deterministic():
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize("bias", [(200, 130), (3, 1, 200, 130), (4, 200, 130), (3, 1, 1, 130)])
def test_repeats_bit_for_bit(bias, device, dtype, request):
    shapes = [(3, 4, 200, 32), (3, 2, 130, 32), (3, 2, 130, 32), bias]
    inputs = [torch.randn(shape, device=device).to(dtype) for shape in shapes]
    inputs[3], incoming = inputs[3].float(), torch.randn_like(inputs[0])

    def run():
        function = seeded(lambda q, k, v, b: attention(q, k, v, bias=b, dropout_p=0.1))
        return reference.differentiated(function, inputs, incoming)

    unordered = run()
    request.getfixturevalue("deterministic")
    first = run()
    assert_same(first[:4], unordered[:4])
    torch.testing.assert_close(first[4], unordered[4])
    for _ in range(3):
        assert_same(run(), first)


@pytest.mark.parametrize("name", ["everything", "shared-bias", "packed-cross"])
def test_threads_do_not_change_the_bits(name):
    case, inputs, incoming = problem(name, "cpu", torch.float32)
    function, threads = seeded(case.function(te_softmax, dropout_p=0.1)), torch.get_num_threads()
    threaded = reference.differentiated(function, inputs, incoming)
    torch.set_num_threads(1)
    try:
        assert_same(reference.differentiated(function, inputs, incoming), threaded)
    finally:
        torch.set_num_threads(threads)


@pytest.mark.parametrize("name", ["everything", "packed-cross"])
def test_strides_and_inputs_left_alone(name, device, dtype):
    case, inputs, incoming = problem(name, device, dtype)
    function, before = case.function(te_softmax), [t.clone() for t in (*inputs, incoming)]
    wanted = reference.differentiated(function, inputs, incoming)
    assert_same([*inputs, incoming], before)
    for layout in (
        lambda t: t.mT.contiguous().mT,
        lambda t: t.transpose(1, 2).contiguous().transpose(1, 2),
    ):
        *qkv, strided = map(layout, (*inputs[:3], incoming))
        assert_same(
            reference.differentiated(function, [*qkv, *inputs[3:]], strided)[:4], wanted[:4]
        )


@pytest.mark.parametrize("queries", [3, 140])
def test_hidden_tiles_are_not_read(queries, device, dtype):
    """A NaN value that was multiplied by its weight of 0 would show."""
    q, incoming = torch.randn(2, 1, 1, queries, 16, device=device).to(dtype)
    k, v = torch.randn(2, 1, 1, 1152, 16, device=device).to(dtype)
    hidden = (torch.arange(1152, device=device) // 384 == 1)[:, None]
    if queries == 3:  # The decode kernel reads its first tiles before it has the mask.
        q, incoming = (t.expand(600, 1, -1, -1) for t in (q, incoming))
        k, v = (t.expand(600, 1, -1, -1) for t in (k, v))
    spoilt = [t.masked_fill(hidden, torch.nan) for t in (k, v)]
    results = [
        reference.differentiated(attention, [q, *kv, ~hidden.T], incoming)
        for kv in ((k, v), spoilt)
    ]
    torch.testing.assert_close(*results, rtol=0, atol=0)


PEAK = """
import resource, sys, torch, te_softmax
def peak(length):
    q, k, v = (torch.randn(1, 1, length, 8, requires_grad=True) for _ in range(3))
    bias = torch.randn(length, requires_grad=True)
    te_softmax.attention(q, k, v, bias=bias, causal=True, dropout_p=0.1).sum().backward()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
print(-peak(256) + peak(12000))
"""


def test_memory_is_linear_on_the_cpu():
    growth = int(subprocess.check_output([sys.executable, "-c", PEAK]))
    assert growth < 12000**2 / 8  # less than one bit per score


@pytest.mark.gpu
def test_memory_is_linear_on_cuda(dtype):
    def peak(length):
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        q, k, v = torch.randn(3, 1, 4, length, 64, device="cuda", dtype=dtype, requires_grad=True)
        bias = torch.randn(length, device="cuda", requires_grad=True)
        attention(q, k, v, bias > -2, bias=bias, causal=True, dropout_p=0.1).sum().backward()
        return torch.cuda.max_memory_allocated() - before

    assert peak(8192) <= 9 * peak(1024)
