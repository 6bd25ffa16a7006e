"""The known faults of the forward pass, on every path."""

import itertools
from functools import partial

import pytest
import torch

from support import reference
from support.cases import CASES, LAYOUTS, T, close, in_fp32_and_fp16, typed
from support.paths import Path, as_tuple
from te_softmax import attention, cached_attention, softmax


@pytest.mark.parametrize("name", CASES)
@in_fp32_and_fp16
def test_case(name, path, dtype):
    function, inputs, wanted = CASES[name]
    close(as_tuple(path(function, *typed(inputs, dtype)))[0], wanted)


@in_fp32_and_fp16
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


@in_fp32_and_fp16
def test_odd_widths(path, dtype):
    run = path.prepare(softmax, [torch.zeros(3, 5, dtype=dtype)], dynamic=[{1: "keys"}])
    for keys in (1, 2, 7, 24, 33, 127, 129, 1025, 4097, 16385, 32769):
        close(run(torch.zeros(3, keys, dtype=dtype)), 1 / keys)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("queries", [2, 40])
@in_fp32_and_fp16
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


@pytest.mark.parametrize("kind", [torch.bool, torch.uint8, torch.int8, torch.int16, torch.int64])
@in_fp32_and_fp16
def test_strided_mask_of_any_type(kind, device, dtype):
    q, mask = torch.randn(1, 1, 21, 8).to(device, dtype), (torch.rand(21, 21) < 0.5).to(device)
    for call in (partial(softmax, q @ q.mT), partial(attention, q, q, q)):
        reference.assert_same_bits(call((3 * mask).to(kind).T), call(mask.T.contiguous()))
