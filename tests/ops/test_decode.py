"""The CUDA decode kernel, however the lengths make it divide the work."""

import math
import random

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

import te_softmax
from support import reference

pytestmark = pytest.mark.gpu


def drawn(count, longest):
    draw = random.Random(count)
    return [draw.randint(0, longest) for _ in range(count)]


# name: heads, key heads, new tokens, head size, lengths
BATCHES = {
    "equal": (12, 12, 1, 64, [1023] * 32),
    "one long": (8, 2, 1, 128, [5, 30000, 0, 700]),
    "ragged": (6, 3, 2, 64, drawn(70, 1500)),
    "many short": (8, 8, 1, 32, drawn(300, 130)),
    "too many to cut": (2, 1, 3, 16, drawn(1100, 200)),
    "over a tile's edge": (4, 1, 8, 128, [57, 60, 63, 64, 1020]),
    "one key head": (32, 1, 1, 128, [40000]),
    "64 rows in rounds": (8, 1, 8, 64, [20000, 9000]),
    "two items a head": (24, 2, 7, 256, [3000, 100]),
    "most parts": (1, 1, 1, 256, [100000]),
    "clusters of two": (16, 16, 3, 64, [9000, 10, 300, 2000, 0, 4000]),
    "more items than clusters": (8, 8, 1, 128, [1400] * 53),
}


def batch(name, dtype=torch.float16):
    heads, kv_heads, tokens, size, lengths = BATCHES[name]
    capacity, lengths = max(lengths) + tokens + 70, torch.tensor(lengths, device="cuda")

    def normal(n, rows):
        return torch.randn(len(lengths), n, rows, size, dtype=dtype, device="cuda")

    stale = torch.arange(capacity, device="cuda")[:, None] >= lengths[:, None, None, None]
    caches = [normal(kv_heads, capacity).masked_fill(stale, math.nan) for _ in "kv"]
    return [2 * normal(heads, tokens), *(normal(kv_heads, tokens) for _ in "kv"), *caches, lengths]


def check(inputs, **options):
    copies = [t.clone() for t in inputs]
    truth = reference.cached_attention(*reference.in_float64(copies), **options)
    plain = reference.cached_attention(*copies, **options)
    reference.assert_accurate(te_softmax.cached_attention(*inputs, **options), plain, truth)
    for cache, wanted in zip(inputs[3:5], copies[3:5], strict=True):
        reference.assert_same_bits(cache, wanted)


@pytest.mark.parametrize("name", BATCHES)
def test_lengths(name, dtype):
    check(batch(name, dtype))


@pytest.mark.parametrize("name", ["equal", "one long", "ragged", "two items a head"])
def test_window_and_padding(name, dtype):
    check(batch(name, dtype), window=(900, None))
    inputs = batch(name, dtype)
    slots = torch.arange(inputs[3].shape[2], device="cuda")
    mask = (slots >= inputs[5][:, None] // 3) & (slots // 200 % 2 == 0) & (slots % 7 > 0)
    check([*inputs, mask[:, None, None]])


def test_bad_lengths_among_cut_items():
    inputs = batch("ragged")
    good = [t.clone() for t in inputs]
    bad = [0, 33, 69]
    inputs[5][bad] = torch.tensor([-1, 2**40, inputs[3].shape[2] - 1], device="cuda")
    before = inputs[3].clone()
    out, wanted = te_softmax.cached_attention(*inputs), te_softmax.cached_attention(*good)
    wanted[bad] = math.nan
    torch.testing.assert_close(out, wanted, equal_nan=True, atol=2e-3, rtol=2e-3)
    reference.assert_same_bits(inputs[3][bad], before[bad])


def test_pieces_of_one_split_do_not_disturb_each_other(dtype):
    """A thread block fetches its next piece into the memory where it joined the last."""
    inputs = batch("more items than clusters", dtype)
    inputs[0] = inputs[0].repeat(1, 33, 1, 1)
    first = te_softmax.cached_attention(*inputs)
    assert all(torch.equal(te_softmax.cached_attention(*inputs), first) for _ in range(300))


def test_one_launch(dtype):
    inputs = batch("one long", dtype)
    te_softmax.cached_attention(*inputs)
    with profile(activities=[ProfilerActivity.CUDA]) as trace:
        te_softmax.cached_attention(*inputs)
        torch.cuda.synchronize()
    assert sum(e.device_type == torch.autograd.DeviceType.CUDA for e in trace.events()) == 1


def test_a_graph_follows_the_lengths():
    inputs = [t.nan_to_num() for t in batch("one long")]
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = te_softmax.cached_attention(*inputs)
    for lengths in ([0] * 4, [30000] * 4, [29000, 64, 63, 8000], [1, 2, 3, 1000]):
        inputs[5].copy_(torch.tensor(lengths))
        graph.replay()
        reference.assert_same_bits(out, te_softmax.cached_attention(*inputs))
