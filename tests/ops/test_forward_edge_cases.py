"""The known faults of the forward pass and of export, on every path."""

import itertools
from functools import partial

import pytest
import torch

from support import reference
from support.cases import (
    CASES,
    LAYOUTS,
    NAN,
    T,
    causal,
    close,
    packed,
    probe,
    step,
    typed,
    values,
)
from support.paths import ORT_PATHS, Path, export, open_session, run_bound
from te_softmax import attention, cached_attention, packed_attention, packed_softmax, softmax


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


@pytest.mark.parametrize("kind", [torch.bool, torch.uint8, torch.int8, torch.int16, torch.int64])
def test_strided_mask_of_any_type(kind, device, dtype):
    q, mask = torch.randn(1, 1, 21, 8).to(device, dtype), (torch.rand(21, 21) < 0.5).to(device)
    for call in (partial(softmax, q @ q.mT), partial(attention, q, q, q)):
        reference.assert_same_bits(call((3 * mask).to(kind).T), call(mask.T.contiguous()))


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
