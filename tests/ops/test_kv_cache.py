"""`cached_attention` writes only its own slots, and reads only the filled ones, on every path."""

import pytest
import torch

from support.cases import (
    NAN,
    T,
    close,
    in_fp32_and_fp16,
    probe,
    step,
    typed,
    values,
)
from support.paths import export, open_session, run_bound
from te_softmax import cached_attention


@in_fp32_and_fp16
def test_stale_cache(path, dtype):
    caches = [torch.full((1, 1, 4, 8), NAN, dtype=dtype) for _ in range(2)]
    run = path.prepare(step, [*typed(probe(1, 0), dtype), *caches, T([0])])
    for length, (value, wanted) in enumerate([(1, 1), (3, 2)]):
        out, *caches = run(*typed(probe(1, value), dtype), *caches, T([length]))
        close(out, wanted)
    close(caches[1], values(1, 3, NAN, NAN))


@in_fp32_and_fp16
def test_ragged_cache(path, dtype):
    zeros, v = torch.zeros(2, 1, 2, 8), torch.cat([values(2, 4), values(6, 8)])
    cache = values(*range(0, 16, 2)).repeat(2, 1, 1, 1)
    inputs = typed(
        [zeros, zeros.clone(), v, torch.zeros_like(cache), cache, T([1, 3], dtype=torch.int32)],
        dtype,
    )
    close(path(step, *inputs)[0], torch.cat([values(1, 2), values(3, 4)]))


@pytest.mark.parametrize("queries", [1, 20])
@in_fp32_and_fp16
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
@in_fp32_and_fp16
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
@in_fp32_and_fp16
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
