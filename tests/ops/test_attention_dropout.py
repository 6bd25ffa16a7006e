"""Dropout in attention: its rate, its seed, and the same draws in the backward pass."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import te_softmax
from support import reference
from support.training import attention_problem, seeded
from support.variants import on_each_device
from te_softmax import attention, packed_attention

DROPPED = [
    *("plain", "causal", "window", "everything", "size-256", "odd-size", "hidden-tiles"),
    *("hidden-tiles-few", "bias-per-key", "packed", "packed-cross", "packed-odd-size"),
]
DROPPED_VARIANTS = [
    *("prefill-64-lse", "prefill-128-sinks", "prefill-64-causal-slopes", "decode-lse"),
    *("prefill-256-dense-extras", "few-rows-padded-extras", "general-dense-extras", "packed-lse"),
    *("mask-documents-odd", "mask-blocks-in-a-band", "bias-full", "bias-float32-128"),
    *("bias-padded", "size-192-128", "size-256-256-packed"),
]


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


def check_against_the_kept_weights(name, device, dtype):
    problem, inputs, incoming = attention_problem(name, device, dtype)
    offsets = inputs[3:] if problem.operator == "packed_attention" else ()
    factors = kept_weights(*inputs[:2], *offsets, p=0.25).double() / 0.75
    ours = seeded(problem.function(te_softmax, dropout_p=0.25))
    plain = problem.function(reference, dropout_factors=factors)
    reference.assert_trains_accurately(ours, plain, inputs, incoming)


@pytest.mark.parametrize("name", DROPPED)
def test_dropout_is_drawn_again_in_backward(name, device, dtype):
    check_against_the_kept_weights(name, device, dtype)


@on_each_device(DROPPED_VARIANTS)
def test_dropout_with_a_variant(name, device, dtype):
    check_against_the_kept_weights(name, device, dtype)


@pytest.mark.parametrize("size", [64, 128, 256, 130])
def test_dropout_where_few_queries_have_their_means_corrected(size, device):
    """The correction must allow for dropout's gain, the cap, the sink and the log-sum-exp."""
    q, k, v = (torch.randn(2, h, n, size, device=device) for h, n in [(4, 3), (2, 90), (2, 90)])
    factors = kept_weights(q, k, p=0.25).double() / 0.75

    def function(module, **options):
        return lambda q, k, v, sinks: module.attention(
            q, k, v, sinks=sinks, causal=True, softcap=3.0, return_lse=True, **options
        )

    reference.assert_trains_accurately(
        seeded(function(te_softmax, dropout_p=0.25)),
        function(reference, dropout_factors=factors),
        [q, k, v + 3, torch.randn(4, device=device) + 4],
        [torch.randn_like(q) + 3, torch.randn_like(q[..., 0])],
    )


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
    problem, inputs, incoming = attention_problem("everything", device, dtype)
    for t in reference.differentiated(
        problem.function(te_softmax, dropout_p=1.0), inputs, incoming
    ):
        assert not t.any()


@pytest.mark.parametrize("name", ["padded", "packed"])
def test_dropout_follows_the_seed_and_repeats_under_checkpointing(name, device):
    problem, inputs, incoming = attention_problem(name, device, torch.bfloat16)
    function = problem.function(te_softmax, dropout_p=0.3)
    wanted = reference.differentiated(seeded(function), inputs, incoming)
    assert not torch.equal(function(*inputs), wanted[0])
    checkpointed = seeded(lambda *inputs: checkpoint(function, *inputs, use_reentrant=False))
    reference.assert_same_results(reference.differentiated(checkpointed, inputs, incoming), wanted)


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
