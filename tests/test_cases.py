"""Small inputs for faults known from fused softmax and attention, with their right answers.

A probe is attention with q = k = 0, so each output is the mean of the values its query may see.
"""

import itertools
import math
from functools import partial

import pytest
import torch

import reference
from paths import ORT_PATHS, Path, export, open_session, run_bound
from te_softmax import attention, cached_attention, packed_attention, packed_softmax, softmax

NAN, INF = math.nan, math.inf


def values(*per_key, size=8):
    return torch.tensor(per_key, dtype=torch.float32).reshape(1, 1, -1, 1).repeat(1, 1, 1, size)


def probe(queries, *per_key):
    return [torch.zeros(1, 1, queries, 8), torch.zeros(1, 1, len(per_key), 8), values(*per_key)]


def packed(*tensors):
    return [t[0].transpose(0, 1) for t in tensors]


def keep(*flags):
    return torch.tensor(flags, dtype=torch.bool)


def with_row(inputs, index, row, value):
    inputs[index][:, :, row] = value
    return inputs


def step(*inputs, **options):
    return cached_attention(*inputs, **options), *inputs[3:5]


def typed(inputs, dtype):
    return [t.to(dtype) if t.is_floating_point() else t for t in inputs]


def close(actual, wanted):
    wanted = torch.as_tensor(wanted).to(actual.dtype).expand(actual.shape)
    torch.testing.assert_close(
        actual, wanted, rtol=2 * torch.finfo(actual.dtype).eps, atol=0, equal_nan=True
    )


causal = partial(attention, causal=True)
T = torch.tensor

# name: (function, inputs, right answer)
CASES = {
    "empty row": (softmax, [torch.zeros(1, 1, 2, 4), keep([1], [0])], [[0.25], [0]]),
    "left padding": (causal, [*probe(3, 9, 2, 4), keep(0, 1, 1)], values(0, 2, 3)),
    "mask leak": (
        partial(softmax, causal=True),
        [T([[-20000.0, 0], [0, 0]])],
        [[1, 0], [0.5, 0.5]],
    ),
    "causal, one query": (causal, probe(1, 0, 2, 4, 6), values(3)),
    "causal, two queries": (causal, probe(2, 0, 2, 4, 6), values(2, 3)),
    "causal, top left": (partial(causal, align="top_left"), probe(2, 0, 2, 4, 6), values(0, 1)),
    "more queries than keys": (causal, probe(3, 2, 4), values(0, 2, 3)),
    "window edge": (partial(causal, window=(1, 0)), probe(4, 0, 2, 4, 6), values(0, 1, 3, 5)),
    "huge window": (partial(attention, window=(2**63, 2**63)), probe(2, 2, 4), values(3, 3)),
    "mask with holes": (attention, [*probe(1, 10, 2, 20, 4), T([0, 1, 0, 1])], values(3)),
    "head order": (
        attention,
        [torch.zeros(1, 4, 1, 8), torch.zeros(1, 2, 1, 8), values(10, 20).transpose(1, 2)],
        values(10, 10, 20, 20).transpose(1, 2),
    ),
    "empty past": (
        lambda q, k, v, past: causal(q, torch.cat([past, k], 2), torch.cat([past, v], 2)),
        [*probe(2, 2, 4), torch.zeros(1, 1, 0, 8)],
        values(2, 3),
    ),
    "no keys": (attention, probe(2), values(0, 0)),
    "no queries": (causal, probe(0, 1, 2), 0),
    "no batch": (causal, [t[:0] for t in probe(2, 1, 2)], 0),
    "no heads": (causal, [t[:, :0] for t in probe(2, 1, 2)], 0),
    "no head size": (
        attention,
        [torch.zeros(1, 1, 1, 0), torch.zeros(1, 1, 2, 0), values(1, 3)],
        2,
    ),
    "no scores": (partial(softmax, causal=True), [torch.zeros(2, 3, 0)], 0),
    "one axis": (partial(softmax, window=(1, 0)), [torch.zeros(3)], [0, 0.5, 0.5]),
    "fp16 overflow": (
        attention,
        [values(40, size=64), values(40, 40, size=64), values(1, 3, size=64)],
        2,
    ),
    "huge scores": (
        attention,
        [values(*[3e4] * 20, size=64), values(3e4, 3e4, 2e4, size=64), values(1, 3, 9, size=64)],
        2,
    ),
    "hidden NaN score": (softmax, [T([[NAN, 0, INF, 0]]), keep(0, 1, 0, 1)], [0, 0.5, 0, 0.5]),
    "hidden NaN key": (attention, [*with_row(probe(20, 9, 2, 4), 1, 0, NAN), keep(0, 1, 1)], 3),
    "future NaN key": (causal, with_row(probe(2, 2, 4), 1, 1, NAN), values(2, NAN)),
    "bias hides NaN": (
        lambda x, b: softmax(x, bias=b),
        [T([[NAN, 0, 0]]), T([-INF, 0, 0])],
        [0, 0.5, 0.5],
    ),
    "bias hides NaN key": (
        lambda q, k, v, b: attention(q, k, v, bias=b),
        [*with_row(probe(20, 9, 2, 4), 1, 0, NAN), T([-INF, 0, 0])],
        3,
    ),
    "mask hides NaN bias": (
        lambda x, m, b: softmax(x, m, bias=b),
        [torch.zeros(1, 2), keep(0, 1), T([NAN, 0])],
        [0, 1],
    ),
    "lowest bias is not hidden": (
        lambda q, k, v: attention(
            q, k, v, bias=q.new_full((2,), torch.finfo(torch.float32).min, dtype=torch.float32)
        ),
        probe(20, 2, 4),
        3,
    ),
    "row of -inf": (softmax, [T([[-INF, -INF], [-INF, 0]])], [[0, 0], [0, 1]]),
    "visible NaN": (
        partial(softmax, causal=True),
        [T([[NAN, 0, 0], [0, 0, 0], [-INF, NAN, -INF]])],
        [[NAN] * 3, [0.5, 0.5, 0], [NAN] * 3],
    ),
    "only NaN": (attention, with_row(probe(20, 1), 1, 0, NAN), NAN),
    "scale of zero": (
        partial(causal, scale=0.0),
        [values(1, 2), values(5, -7), values(2, 4)],
        values(2, 3),
    ),
    "empty sequence": (
        lambda x, n: packed_softmax(x, n, 1),
        [torch.zeros(5), T([0, 2, 0, 1, 0])],
        [0.5, 0.5, 0.5, 0.5, 1],
    ),
    "empty sequence in attention": (
        packed_attention,
        [*packed(*probe(2, 9, 2, 4, 9)), T([0, 0, 2, 2]), T([0, 1, 3, 4])],
        3,
    ),
    "packed tail": (
        packed_attention,
        [*packed(*[values(0, 0, 0, 0, NAN, NAN)] * 2, values(1, 3, 5, 7, NAN, NAN)), T([0, 2, 4])],
        *packed(values(2, 2, 6, 6, 0, 0)),
    ),
    "NaN stays in its sequence": (
        packed_attention,
        [*packed(*probe(4, NAN, NAN, NAN, 5)), T([0, 3, 4])],
        *packed(values(NAN, NAN, NAN, 5)),
    ),
    "packed causal alignment": (
        partial(packed_attention, causal=True),
        [*packed(*probe(4, 0, 2, 4, 2, 4)), T([0, 1, 4]), T([0, 3, 5])],
        *packed(values(2, 0, 2, 3)),
    ),
    "only a tail": (packed_attention, [*packed(*probe(2, 1, 2)), T([0])], 0),
    "no packed keys": (packed_attention, [*packed(*probe(2)), T([0, 2]), T([0, 0])], 0),
    "no tokens": (packed_attention, [*packed(*probe(0)), T([0, 0])], 0),
    "no sequences": (lambda x, n: packed_softmax(x, n, 2), [torch.zeros(0), T([0, 0])], 0),
    "packed empty row": (
        lambda x, n, b: packed_softmax(x, n, 1, b),
        [torch.zeros(5), T([1, 2]), T([-INF, 0, -INF])],
        [0, 1, 0, 1, 0],
    ),
}


@pytest.fixture(params=[torch.float32, torch.float16], ids=["fp32", "fp16"])
def dtype(request):
    """These two reach every kernel; bfloat16 is covered by the accuracy tests."""
    return request.param


@pytest.mark.parametrize("name", CASES)
def test_case(name, path, dtype):
    function, inputs, wanted = CASES[name]
    close(path(function, *typed(inputs, dtype)), wanted)


def test_stale_cache(path, dtype):
    caches = [torch.full((1, 1, 4, 8), NAN, dtype=dtype) for _ in range(2)]
    run = path.prepare(step, [*typed(probe(1, 0), dtype), *caches, T([0])])
    for length, (value, wanted) in enumerate([(1, 1), (3, 2)]):
        out, *caches = run(*typed(probe(1, value), dtype), *caches, T([length]))
        close(out, wanted)
    close(caches[1], values(1, 3, NAN, NAN))


def test_ragged_cache(path, dtype):
    zeros, v = torch.zeros(2, 1, 2, 8), torch.cat([values(2, 4), values(6, 8)])
    cache = values(*range(0, 16, 2)).repeat(2, 1, 1, 1)
    inputs = typed(
        [zeros, zeros.clone(), v, torch.zeros_like(cache), cache, T([1, 3], dtype=torch.int32)],
        dtype,
    )
    close(path(step, *inputs)[0], torch.cat([values(1, 2), values(3, 4)]))


@pytest.mark.parametrize("queries", [1, 20])
def test_cache_bounds(queries, path, dtype):
    capacity = queries + 3
    new = [t.repeat(2, 1, 1, 1) for t in typed(probe(queries, *[5] * queries), dtype)]
    caches = [torch.full((2, 1, capacity, 8), 5, dtype=dtype) for _ in range(2)]
    run = path.prepare(step, [*new, *caches, T([0, 0])])
    for length in (4, -1, 2**62, -(2**62), 2**32):
        if path.is_cpu_kernel:
            with pytest.raises(Exception, match=rf"lengths\[0\] is {length}.*capacity {capacity}"):
                run(*new, *caches, T([length, 0]))
            continue
        out, *after = run(*new, *caches, T([length, 3]))
        close(out, T([NAN, 5]).reshape(2, 1, 1, 1))
        close(after[0][0], 5)
        close(after[0][1], values(5, 5, 5, *[0] * queries)[0])


@pytest.mark.parametrize("length", [4, -1])
def test_memory_around_a_full_cache_is_untouched(length, device, dtype):
    memory = torch.full((2, 3, 1, 4, 8), 5, dtype=dtype, device=device)
    inputs = [t.to(device) for t in typed(probe(1, 1), dtype)]
    inputs += [memory[0, 1:2], memory[1, 1:2], T([length], device=device)]
    if device == "cpu":
        with pytest.raises(ValueError, match="do not fit"):
            cached_attention(*inputs)
    else:
        assert cached_attention(*inputs).isnan().all()
    assert (memory == 5).all()


@pytest.mark.parametrize("kind", ["kernel", "standard", "fallback"])
def test_cache_bound_in_place(kind, device, dtype):
    inputs = typed(
        [*probe(1, 1), *[torch.full((1, 1, 4, 8), NAN) for _ in range(2)], T([0])], dtype
    )
    session = open_session(
        export(step, inputs, fused=kind != "standard"), device, library=kind == "kernel"
    )
    inputs = [t.to(device) for t in inputs]
    out = torch.empty_like(inputs[0])
    for value, wanted in [(1, 1), (3, 2)]:
        inputs[2].fill_(value)
        run_bound(session, inputs, [out, *inputs[3:5]])
        inputs[5] += 1
        close(out.cpu(), wanted)


def test_broadcasting(path, dtype):
    scores = torch.randn(2, 2, 2, 2).to(dtype)
    qkv = [torch.randn(2, 2, 2, 8).to(dtype) for _ in range(3)]

    def both(scores, q, k, v, mask, bias):
        return softmax(scores, mask, bias=bias), attention(q, k, v, mask, bias=bias)

    free = [{axis: f"{name}{axis}" for axis in range(4)} for name in "mb"]
    run = path.prepare(both, [scores, *qkv, scores > 0, scores.clone()], dynamic=[{}] * 4 + free)
    for mask_shape, bias_shape in itertools.product(itertools.product((1, 2), repeat=4), repeat=2):
        mask, bias = torch.rand(mask_shape) < 0.7, torch.randn(bias_shape).to(dtype)
        expanded = [t.expand(2, 2, 2, 2).contiguous() for t in (mask, bias)]
        for a, b in zip(run(scores, *qkv, mask, bias), run(scores, *qkv, *expanded), strict=True):
            assert torch.equal(a, b)


def test_odd_widths(path, dtype):
    run = path.prepare(softmax, [torch.zeros(3, 5, dtype=dtype)], dynamic=[{1: "keys"}])
    for keys in (1, 2, 7, 24, 33, 127, 129, 1025, 4097, 16385, 32769):
        close(run(torch.zeros(3, keys, dtype=dtype)), 1 / keys)


def test_large_grid(path, dtype):
    v = values(1, 3).repeat(65537, 1, 1, 1)
    v[-1] = values(5, 7)
    out = path(attention, *typed([torch.zeros(65537, 1, 1, 8), torch.zeros_like(v), v], dtype))
    close(out[:-1], 2)
    close(out[-1], 6)


@pytest.mark.parametrize("queries", [1, 17])
def test_many_heads_with_backward(queries, device, dtype):
    v = values(1, 3).repeat(1, 65537, 1, 1).to(device, dtype).requires_grad_()
    out = attention(v.new_zeros(1, 65537, queries, 8), torch.zeros_like(v), v)
    close(out.detach().cpu(), 2)
    out.sum().backward()
    close(v.grad.cpu(), queries / 2)


def test_large_grid_softmax_backward(device, dtype):
    x = torch.zeros(65537, 1, 1, 2, dtype=dtype, device=device, requires_grad=True)
    softmax(x)[..., 0].sum().backward()
    close(x.grad.cpu(), [0.25, -0.25])


LAYOUTS = {
    "transposed": lambda t: t.mT.contiguous().mT,
    "tokens first": lambda t: t.transpose(1, 2).contiguous().transpose(1, 2),
    "one element in": lambda t: torch.cat([t.flatten()[:1], t.flatten()])[1:].view(t.shape),
    "sliced": lambda t: torch.cat([t, t[..., :3]], -1)[..., : t.shape[-1]],
    "every other": lambda t: t.repeat_interleave(2, -1)[..., ::2],
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("queries", [2, 40])
def test_strides(layout, queries, device, dtype):
    def everything(q, k, v, k_cache, v_cache, mask, bias, scores):
        lengths = T([3, 8], device=device)
        cached = cached_attention(q, k, v, k_cache, v_cache, lengths, mask, bias=bias)
        dense = attention(q, k_cache, v_cache, mask, bias=bias)
        return cached, dense, k_cache, v_cache, softmax(scores, mask, bias=bias)

    shapes = [(queries, 16)] * 3 + [(48, 16)] * 2 + [(queries, 48)] * 3
    inputs = [torch.randn(2, 2, *shape).to(dtype) for shape in shapes]
    inputs[5] = inputs[5] > -1
    run = Path("torch", device)
    for a, b in zip(
        run(everything, *map(LAYOUTS[layout], inputs)), run(everything, *inputs), strict=True
    ):
        reference.assert_same_bits(a, b)


@pytest.mark.parametrize("layout", [*LAYOUTS, "same rows", "same columns"])
def test_gradient_strides(layout, device, dtype):
    x = torch.randn(2, 3, 5, 37, device=device).to(dtype).requires_grad_()
    grad = torch.randn_like(x)
    repeats = {"same rows": grad[0, 0, 0].expand_as(x), "same columns": grad[..., :1].expand_as(x)}
    grad = repeats[layout] if layout in repeats else LAYOUTS[layout](grad)
    a, b = (torch.autograd.grad(softmax(x), x, g)[0] for g in (grad, grad.contiguous()))
    reference.assert_same_bits(a, b)


def test_empty_row_has_no_gradient(device, dtype):
    x = torch.zeros(1, 1, 2, 4, dtype=dtype, device=device, requires_grad=True)
    bias = torch.zeros(2, 4, device=device, requires_grad=True)
    grad = T([[1, 0, 0, 0], [NAN, 1, INF, 2]], dtype=dtype, device=device).view_as(x)
    softmax(x, keep([1], [0]).to(device), bias=bias).backward(grad)
    for t in (x, bias):
        close(t.grad.cpu(), [[3 / 16, -1 / 16, -1 / 16, -1 / 16], [0, 0, 0, 0]])


def gradients(function, inputs, device, dtype):
    """With an incoming gradient of 1."""
    inputs = [
        t.to(device, copy=True).requires_grad_(t.is_floating_point()) for t in typed(inputs, dtype)
    ]
    learned = [t for t in inputs if t.requires_grad]
    return [t.cpu() for t in torch.autograd.grad(function(*inputs).sum(), learned)]


# case: the gradient of v. Those of q and k are 0.
GRADIENTS = {
    "empty sequence in attention": packed(values(0, 1, 1, 0))[0],
    "packed tail": packed(values(1, 1, 1, 1, 0, 0))[0],
    "only a tail": 0,
    "no packed keys": 0,
    "no tokens": 0,
    "left padding": values(0, 1.5, 0.5),
    "more queries than keys": values(1.5, 0.5),
    "window edge": values(1.5, 1, 1, 0.5),
    "mask with holes": values(0, 0.5, 0, 0.5),
    "head order": 2,
    "lowest bias is not hidden": 10,
    "no keys": 0,
    "no queries": 0,
    "no batch": 0,
    "no heads": 0,
    "no head size": 0.5,
    "scale of zero": values(1.5, 0.5),
}


@pytest.mark.parametrize("name", GRADIENTS)
def test_case_backward(name, device, dtype):
    results = gradients(*CASES[name][:2], device, dtype)
    for actual, wanted in zip(results, [0, 0, GRADIENTS[name]], strict=True):
        close(actual, wanted)


def test_huge_scores_backward(device, dtype):
    close(gradients(*CASES["huge scores"][:2], device, dtype)[2], values(10, 10, 0, size=64))


def test_no_value_size_backward(device, dtype):
    inputs = [torch.ones(1, 1, 2, 8), torch.ones(1, 1, 3, 8), torch.ones(1, 1, 3, 0)]
    for gradient in gradients(attention, inputs, device, dtype):
        close(gradient, 0)


def test_large_grid_backward(device, dtype):
    zeros = torch.zeros(65537, 1, 2, 8)
    close(gradients(attention, [zeros[:, :, :1], zeros, zeros], device, dtype)[2], 0.5)


@pytest.mark.parametrize("kind", ["torch", "plain", "kernel", "standard", "fallback"])
def test_bad_offsets_are_an_error_on_the_cpu(kind):
    inputs, good = packed(*probe(5, 1, 2, 3, 4, 5)), T([0, 2, 5])
    run = Path(kind, "cpu").prepare(packed_attention, [*inputs, good, good.clone()])
    for bad in (T([1, 2, 5]), T([0, 4, 2]), T([0, 2, 6]), T([-1, 2, 5])):
        for offsets in ((bad, good), (good, bad)):
            with pytest.raises(Exception, match=r"cu_seqlens_|Reshape|split"):
                run(*inputs, *offsets)


@pytest.mark.gpu
def test_bad_offsets_stay_in_bounds(dtype):
    for offsets in ([0, 900, 4], [-5, 2**62, 300], [200, 100, 0], [7, 7, -(2**62)]):
        memory = torch.full((3, 900, 2, 8), NAN, dtype=dtype, device="cuda")
        memory[:, 300:600] = 1
        q, k, v = memory[:, 300:600].requires_grad_()
        out = packed_attention(q, k, v, T([0, 100, 300], device="cuda"), T(offsets, device="cuda"))
        assert out.isfinite().all()
        assert torch.autograd.grad(out.sum(), q)[0].isfinite().all()
        packed_attention(q, k, v, T(offsets, device="cuda")).sum().backward()
        torch.cuda.synchronize()


def test_shared_gradient(device, dtype):
    x = torch.zeros(1, 2, dtype=dtype, device=device, requires_grad=True)
    grad = T([[1, 0]], dtype=dtype, device=device)
    (softmax(x) + x).backward(grad)
    close(x.grad.cpu(), [1.25, -0.25])
    close(grad.cpu(), [1, 0])


def test_packed_tail_is_never_read_or_left_unwritten(device, dtype):
    x = torch.zeros(7, dtype=dtype, device=device)
    for lengths, wanted in [
        ([2], [0.5] * 4 + [NAN] * 3),
        ([1, 9], [1] + [NAN] * 6),
        ([2**62, 1], NAN),
    ]:
        with pytest.raises(ValueError, match="scores has 7 elements"):
            packed_softmax(x, lengths, 1)
        if device == "cuda":
            close(packed_softmax(x, T(lengths, device=device), 1).cpu(), wanted)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["torch", "kernel"])
def test_large_index(kind):
    x = torch.zeros(2097153, 1024, dtype=torch.float16, device="cuda")
    x[-1, -1] = 30
    if kind == "torch":
        out = softmax(x)
    else:
        out = torch.empty_like(x)
        model = export(softmax, [x[:2].cpu()], fused=True, dynamic=[{0: "rows"}])
        run_bound(open_session(model, "cuda", library=True), [x], [out])
    close(out[0].cpu(), 1 / 1024)
    close(out[-1, -1].cpu(), 1)


@pytest.mark.gpu
@pytest.mark.parametrize(("queries", "size"), [(1, 128), (32, 128), (1, 127)])
def test_large_index_attention(queries, size):
    v = torch.zeros(16385, 1, 1025, size, dtype=torch.float16, device="cuda")
    assert v[:-1].numel() > 2**31 * 127 / 128
    v[-1] = 3
    out = attention(v.new_zeros(16385, 1, queries, size), v.detach(), v.requires_grad_())
    close(out[-1].detach().cpu(), 3)
    assert not out[:-1].any()
    (grad,) = torch.autograd.grad(out, v, out.detach())
    close(grad[-1].cpu(), 3 * queries / 1025)
    assert not grad[:-1].any()


@pytest.mark.parametrize("path", ORT_PATHS)
def test_frozen_shape(path, dynamo):
    def block(x, mask):
        return softmax(x @ x.transpose(2, 3), mask, causal=True) @ x + attention(
            x, x, x, mask, causal=True
        )

    def inputs(batch, length):
        return torch.randn(batch, 2, length, 8), torch.rand(batch, 1, 1, length) < 0.8

    dynamic = [{0: "batch", 2: "length"}, {0: "batch", 3: "length"}]
    run = path.prepare(block, inputs(2, 5), dynamo=dynamo, dynamic=dynamic)
    for shape in [(1, 1), (3, 7), (2, 33)]:
        given = inputs(*shape)
        torch.testing.assert_close(run(*given), block(*given))


@pytest.mark.parametrize("path", ORT_PATHS)
def test_frozen_packing(path, dynamo):
    def block(x, offsets):
        return packed_attention(x, x[:, :2], x[:, 2:], offsets, causal=True)

    def inputs(*offsets):
        return torch.randn(offsets[-1] + 1, 4, 8), T(offsets, dtype=torch.int32)

    run = path.prepare(block, inputs(0, 3), dynamo=dynamo, dynamic=[{0: "tokens"}, {0: "offsets"}])
    for offsets in [(0,), (0, 1), (0, 40, 40, 47)]:
        given = inputs(*offsets)
        torch.testing.assert_close(run(*given), block(*given))


@pytest.mark.parametrize("path", ORT_PATHS)
def test_frozen_branch(path, dynamo):
    dynamic = [{0: "batch", 2: "queries"}, {0: "batch", 2: "keys"}, {0: "batch", 2: "keys"}]
    run = path.prepare(causal, probe(1, 0, 2), dynamo=dynamo, dynamic=dynamic)
    inputs = [t.repeat(2, 1, 1, 1) for t in probe(3, 0, 2, 4, 6)]
    close(run(*inputs), values(1, 2, 3))


@pytest.mark.parametrize("path", ORT_PATHS)
def test_cache_through_export(path, dynamo):
    caches = [torch.zeros(1, 1, 4, 8) for _ in range(2)]
    run = path.prepare(step, [*probe(1, 0), *caches, T([0])], dynamo=dynamo)
    for length, (value, wanted) in enumerate([(1, 1), (3, 2)]):
        out, *caches = run(*probe(1, value), *caches, T([length]))
        close(out, wanted)


@pytest.mark.parametrize("path", ORT_PATHS)
def test_computed_scale(path, dynamo):
    def block(x):
        scale = x.size(-1) ** -0.5
        return softmax(x, scale=scale) + attention(x, x, x, scale=scale)

    x = torch.randn(2, 2, 5, 24)
    torch.testing.assert_close(
        path.prepare(block, [x], dynamo=dynamo, dynamic=[{2: "length"}])(x), block(x)
    )


@pytest.mark.parametrize("kind", ["kernel", "standard", "fallback"])
def test_empty_past_as_a_null_pointer(kind, device, dynamo):
    function, inputs, wanted = CASES["empty past"]
    dynamic = [{2: "new"}] * 3 + [{2: "past"}]
    model = export(function, inputs, fused=kind != "standard", dynamo=dynamo, dynamic=dynamic)
    session = open_session(model, device, library=kind == "kernel")
    for past, answer in [(inputs[3], wanted), (values(0), values(1, 2))]:
        feed = {f"x{i}": t.numpy() for i, t in enumerate([*inputs[:3], past])}
        close(torch.from_numpy(session.run(None, feed)[0]), answer)
