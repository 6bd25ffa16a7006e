"""The operators as citizens of PyTorch: opcheck, compile, export, autocast, graphs and streams."""

import onnxruntime as ort
import pytest
import torch
from torch.profiler import ProfilerActivity, profile

import te_softmax
from support import reference
from support.paths import Wrapped, as_tuple, bind, export, open_session
from support.problems import PROBLEMS

OPS = torch.ops.te_softmax_ops
SOME = [
    "softmax-odd",
    "softmax-packed-bias",
    "attention-everything",
    "attention-packed-cross",
    "attention-decode",
    "attention-chunk",
]


def problem(name, device, dtype=torch.float32):
    return PROBLEMS[name].function(te_softmax), [t.to(device) for t in PROBLEMS[name].inputs(dtype)]


def assert_same(actual, wanted):
    for a, b in zip(as_tuple(actual), as_tuple(wanted), strict=True):
        reference.assert_same_bits(a.detach(), b.detach())


def operator_calls(device):
    def new(*shape, grad=True):
        return torch.randn(shape, device=device, requires_grad=grad)

    mask, seed = new(5, 7, grad=False) > -1, torch.tensor([7], device=device)
    seqlens, lengths = torch.tensor([2, 3], device=device), torch.tensor([1, 0], device=device)
    dense, packed = (0.5, 3, 0, False, 1), (0.5, -1, -1, False, 2)
    q = new(2, 5, 4, 8, grad=False).transpose(1, 2).requires_grad_()
    options, offsets = (None, -1, 0, False, 2.0, 0.3), torch.tensor([0, 2, 6], device=device)
    attention = (q, new(2, 2, 7, 8), new(2, 2, 7, 4), mask, new(7), None, None, seed, *options)
    tokens = (
        new(7, 4, 8),
        new(6, 2, 8),
        new(6, 2, 4),
        None,
        None,
        offsets,
        offsets,
        seed,
        *options,
    )
    fixed = [a.detach() if torch.is_tensor(a) else a for a in attention]
    out, log_sum_exp = OPS.attention(*fixed)
    qkv = new(7, 3, 2, 8, grad=False)
    stacked = OPS.attention(
        *qkv.unbind(1), None, None, offsets, offsets, None, None, -1, -1, False, 0.0, 0.0
    )
    cached = (
        *(new(2, 2, n, 8, grad=False) for n in (5, 5, 5, 7, 7)),
        lengths,
        mask,
        None,
        0.5,
        -1,
        0.0,
    )
    y = new(5, 7, grad=False).softmax(-1)
    return {
        "softmax": (new(2, 5, 7), mask, new(7), None, *dense, False),
        "softmax packed": (new(26), None, new(5), seqlens, *packed, False),
        "softmax_dropout": (new(2, 5, 7), None, new(7), None, *dense, False, seed, 0.3),
        "softmax_backward": (y, torch.randn_like(y), None, None, [7], *dense, 0.0),
        "triangle_slice": (new(9, 9, grad=False) > 0, y),
        "attention": attention,
        "attention packed": tokens,
        "attention_backward": (torch.randn_like(out), out, log_sum_exp, [7], *fixed),
        "stacked_attention_backward": (new(7, 2, 8, grad=False), *stacked, qkv, offsets, None, 0.0),
        "cached_attention": cached,
        "cached_attention_kernel": cached,
        "cached_attention_functional": cached,
    }


@pytest.mark.parametrize("name", operator_calls("cpu"))
def test_opcheck(name, device):
    results = torch.library.opcheck(
        getattr(OPS, name.split()[0]).default, operator_calls(device)[name]
    )
    assert set(results.values()) == {"SUCCESS"}


@pytest.mark.parametrize("name", SOME)
def test_compile(name, device):
    torch.compiler.reset()
    function, inputs = problem(name, device)
    trains = PROBLEMS[name].operator != "cached_attention"
    results = []
    for run in (function, torch.compile(function, fullgraph=True)):
        copies = [t.clone().requires_grad_(trains and t.is_floating_point()) for t in inputs]
        out = as_tuple(run(*copies))[0]
        grads = (
            torch.autograd.grad(out.square().sum(), [t for t in copies if t.requires_grad])
            if trains
            else ()
        )
        results.append((out, *copies, *grads))
    torch.testing.assert_close(*results, equal_nan=True)


def test_compile_with_dynamic_shapes_and_dropout(device):
    torch.compiler.reset()

    @torch.compile(fullgraph=True, dynamic=True)
    def block(x):
        x = x.transpose(1, 2)
        return te_softmax.attention(x, x, x, causal=True), te_softmax.softmax(x, dropout_p=0.5)

    for batch, length in [(2, 9), (5, 30)]:
        x = torch.randn(batch, length, 3, 8, device=device)
        with torch.compiler.set_stance("default" if batch == 2 else "fail_on_recompile"):
            attended, dropped = block(x)
        x = x.transpose(1, 2)
        assert_same(attended, te_softmax.attention(x, x, x, causal=True))
        torch.testing.assert_close(dropped, x.softmax(-1) * 2 * (dropped != 0))
        assert 0.3 < (dropped == 0).float().mean() < 0.7


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("name", SOME)
def test_torch_export(name, strict, device):
    function, inputs = problem(name, device)
    program = torch.export.export(
        Wrapped(function), tuple(t.clone() for t in inputs), strict=strict
    )
    assert "te_softmax_ops" in str(program.graph)
    assert_same(program.module()(*(t.clone() for t in inputs)), function(*inputs))


def test_autocast(device):
    q, caches = (
        torch.randn(1, 2, 3, 8, device=device),
        torch.zeros(2, 1, 2, 4, 8, device=device).bfloat16(),
    )
    low, lengths = q.bfloat16(), torch.tensor([0], device=device)
    with torch.autocast(device, torch.bfloat16):
        mixed = te_softmax.attention(q, low, q)
        offsets = torch.tensor([0, 2], device=device)
        assert te_softmax.packed_attention(q[0], q[0], q[0], offsets).dtype == torch.bfloat16
        assert te_softmax.cached_attention(q, q, q, *caches, lengths).dtype == torch.bfloat16
        assert [te_softmax.softmax(t).dtype for t in (q, low)] == [torch.float32, torch.bfloat16]
    assert_same(mixed, te_softmax.attention(low, low, low))
    assert_same(caches[0, :, :, :3], low)


def test_output_is_laid_out_like_q(device):
    q = torch.randn(2, 5, 3, 8, device=device).transpose(1, 2)
    assert te_softmax.attention(q, q, q).transpose(1, 2).is_contiguous()
    assert te_softmax.attention(q.contiguous(), q, q).is_contiguous()


@pytest.mark.parametrize("name", SOME)
def test_inputs_are_left_alone_and_a_repeat_changes_nothing(name, device, dtype):
    function, inputs = problem(name, device, dtype)
    before, first = [t.clone() for t in inputs], [t.clone() for t in as_tuple(function(*inputs))]
    with torch.inference_mode():
        assert_same(function(*(t.clone() for t in inputs)), tuple(first))
    caches = (3, 4) if PROBLEMS[name].operator == "cached_attention" else ()
    for index in set(range(len(inputs))) - set(caches):
        assert_same(inputs[index], before[index])


def test_cached_attention_has_no_gradient():
    q, caches = (
        torch.randn(1, 1, 2, 8, requires_grad=True),
        [torch.zeros(1, 1, 4, 8) for _ in range(2)],
    )
    out = te_softmax.cached_attention(q, q, q, *caches, torch.tensor([0]))
    assert not caches[0].requires_grad
    with pytest.raises(RuntimeError, match="inference only"):
        out.sum().backward()


@pytest.mark.parametrize("function", [te_softmax.softmax, lambda x: te_softmax.attention(x, x, x)])
def test_second_derivative_is_refused(function):
    x = torch.randn(1, 1, 2, 3, requires_grad=True)
    (grad,) = torch.autograd.grad(function(x).square().sum(), x, create_graph=True)
    with pytest.raises(NotImplementedError, match="second derivatives"):
        grad.sum().backward()


@pytest.mark.gpu
@pytest.mark.parametrize("name", [*SOME, "attention-rare-types"])
def test_cuda_graph_without_synchronising(name, dtype):
    function, inputs = problem(name, "cuda", dtype)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = as_tuple(function(*inputs))[0]
    for _ in range(2):
        inputs[0].normal_()
        if PROBLEMS[name].operator == "cached_attention":
            inputs[5] //= 2
        graph.replay()
        assert_same(out, as_tuple(function(*inputs))[0])


@pytest.mark.gpu
@pytest.mark.parametrize("on_host", [False, True])
def test_packed_batch_is_one_launch(on_host):
    lengths = torch.tensor([700, 3, 90], device="cpu" if on_host else "cuda")
    x = torch.randn(2 * int((lengths**2).sum()), device="cuda")
    with profile(activities=[ProfilerActivity.CUDA]) as trace:
        te_softmax.packed_softmax(x, lengths, 2)
        torch.cuda.synchronize()
    assert sum(e.device_type == torch.autograd.DeviceType.CUDA for e in trace.events()) == 1


@pytest.mark.gpu
@pytest.mark.parametrize("count", [5, 2000])
def test_host_lengths_give_the_same_bits(count):
    lengths = torch.randint(12, (count,))
    x = torch.randn(3 * int((lengths**2).sum()), device="cuda")
    assert_same(
        te_softmax.packed_softmax(x, lengths, 3), te_softmax.packed_softmax(x, lengths.cuda(), 3)
    )


def between_matmuls(x, weight):
    y = (x @ weight).view(1, 8, 2048, 256)
    y = te_softmax.softmax(y) + te_softmax.attention(y[:, :, :1], y, y)
    return y.view(2048, 2048) @ weight


@pytest.mark.gpu
@pytest.mark.parametrize("in_ort", [False, True])
def test_users_stream(in_ort):
    xs = torch.randn(200, 2048, 2048, device="cuda", dtype=torch.float16)
    weight = torch.randn(2048, 2048, device="cuda", dtype=torch.float16) / 45
    stream = torch.cuda.Stream()
    if in_ort:
        model = export(between_matmuls, [xs[0], weight], fused=True)
        session = open_session(
            model, "cuda", library=True, user_compute_stream=str(stream.cuda_stream)
        )
        unsynchronised = ort.RunOptions()
        unsynchronised.add_run_config_entry("disable_synchronize_execution_providers", "1")

    def run_all(after_each):
        outputs = torch.zeros_like(xs)
        pairs = list(zip(xs, outputs, strict=True))
        bindings = [in_ort and bind(session, [x, weight], [out]) for x, out in pairs]
        torch.cuda.synchronize()
        for (x, out), binding in zip(pairs, bindings, strict=True):
            if in_ort:
                session.run_with_iobinding(binding, unsynchronised)
            else:
                out.copy_(between_matmuls(x, weight))
            after_each()
        torch.cuda.synchronize()
        return outputs

    wanted = run_all(torch.cuda.synchronize)
    with torch.cuda.stream(stream):
        assert torch.equal(run_all(lambda: None), wanted)
    torch.testing.assert_close(wanted[-1], between_matmuls(xs[-1], weight), atol=2e-2, rtol=2e-2)
