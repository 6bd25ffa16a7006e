"""With `invariant=True`, however a row is computed, it has the bits of one causal pass."""

import itertools
import math

import pytest
import torch
from torch.nn.functional import pad

import onnx_ops
import te_softmax
from support import reference
from support.problems import EXTRAS, Attention
from support.variants import on_each_device

# Heads, key heads, head size, value size, and options.
MODELS = {
    "plain": (4, 2, 64, 64, {}),
    "size-128": (8, 1, 128, 128, {}),
    "extras": (4, 2, 64, 64, EXTRAS),
    "window": (2, 2, 128, 128, {"window": (100, None), "sinks": True}),
    "softcap": (3, 1, 80, 80, {"softcap": 5.0, "slopes": 0.1, "window": (150, None)}),
    "size-256": (2, 1, 256, 256, {}),
    "size-192-128": (2, 2, 192, 128, {"scale": 0.1}),
    "size-20": (4, 2, 20, 20, EXTRAS | {"window": (170, None)}),
    "size-320": (1, 1, 320, 320, {}),
}


class Sequence:
    """One sequence as [tokens, heads, size], with the results of one causal pass over it."""

    def __init__(self, name, dtype, device, length=None):
        heads, kv_heads, size, v_size, options = MODELS[name]
        self.length = length or (270 if device == "cpu" else 600)
        options = options | {"return_lse": True, "invariant": True}
        problem = Attention(1, heads, kv_heads, self.length, self.length, size, v_size, **options)
        q, k, v, *per_head = (t.to(device) for t in problem.inputs(dtype))
        names = ["sinks"] * bool(problem.sinks) + ["alibi_slopes"] * bool(problem.slopes)
        self.options = problem.options | dict(zip(names, per_head, strict=True))
        self.qkv, self.device = [t[0].transpose(0, 1) for t in (q, k, v)], device
        self.wanted = [t[0] for t in self.attention(*(t[None] for t in self.qkv), causal=True)]

    def attention(self, q, k, v, *rest, operator=te_softmax.attention, **options):
        """Takes and gives [batch, tokens, heads, ...]."""
        batched = (t.transpose(1, 2) for t in (q, k, v))
        return [t.transpose(1, 2) for t in operator(*batched, *rest, **self.options | options)]

    def among_others(self, before, after, rows=slice(None)):
        """Its q, k and v with other tokens on both sides."""
        return [
            torch.cat(
                [
                    t.new_empty(before, *t.shape[1:]).normal_(),
                    t[rows],
                    t.new_empty(after, *t.shape[1:]).normal_(),
                ]
            )
            for t in self.qkv
        ]

    def tensor(self, values):
        return torch.tensor(values, device=self.device)

    def chunks(self):
        """Single tokens over the edges of tiles and pages, and chunks for every kernel."""
        ends = [0, 1, 2, 15, 16, 17, 62, 63, 64, 65, 67, 84, 127, 128, 129, 145]
        ends += range(self.length - 3, self.length + 1)
        return list(itertools.starmap(slice, itertools.pairwise(ends)))

    def check(self, results, at=slice(None), rows=slice(None)):
        for actual, wanted in zip(results, self.wanted, strict=True):
            same = (actual[at] == wanted[rows]).flatten(1).all(1)
            assert same.all(), f"rows {(~same).nonzero()[:8, 0].tolist()} of {rows} differ"
            reference.assert_same_bits(actual[at], wanted[rows])


def stacked(sequences):
    return [torch.stack(tensors) for tensors in zip(*sequences, strict=True)]


@on_each_device(MODELS)
def test_the_training_pass_in_a_batch(name, dtype, device):
    s = Sequence(name, dtype, device)
    batch = stacked([s.among_others(0, 33)] * (2 if device == "cpu" else 40))
    results = s.attention(*(t.requires_grad_() for t in batch), causal=True)
    s.check([t[-1].detach() for t in results], slice(s.length))


@on_each_device(MODELS)
def test_left_padding(name, dtype, device):
    s, pads = Sequence(name, dtype, device), (0, 1, 64, 131)
    batch = stacked([s.among_others(n, 131 - n) for n in pads])
    mask = (torch.arange(s.length + 131, device=device) >= s.tensor(pads)[:, None])[:, None, None]
    results = s.attention(*batch, mask, causal=True)
    for b, n in enumerate(pads):
        s.check([t[b] for t in results], slice(n, n + s.length))


@on_each_device(MODELS)
def test_left_padding_in_a_cache(name, dtype, device):
    s, pads = Sequence(name, dtype, device), (0, 37)
    q, k, v = stacked([s.among_others(n, 37 - n) for n in pads])
    caches = [t.transpose(1, 2).clone() for t in (k, v)]
    mask = (torch.arange(s.length + 37, device=device) >= s.tensor(pads)[:, None])[:, None, None]
    for first, count in ((s.length - 1, 1), (100, 5), (40, 90)):
        new = [t[:, first : first + count] for t in (q, k, v)]
        lengths = s.tensor([first, first])
        results = s.attention(*new, *caches, lengths, mask, operator=te_softmax.cached_attention)
        for b, n in enumerate(pads):
            s.check([t[b] for t in results], rows=slice(first - n, first - n + count))


@on_each_device(MODELS)
def test_documents_in_a_mask(name, dtype, device):
    s = Sequence(name, dtype, device)
    document = torch.arange(4, device=device).repeat_interleave(s.tensor([70, 5, s.length, 20]))
    mask = (document[:, None] == document).tril()
    results = s.attention(*stacked([s.among_others(75, 20)]), mask)
    s.check([t[0] for t in results], slice(75, -20))


@on_each_device(MODELS)
def test_packed(name, dtype, device):
    s = Sequence(name, dtype, device)
    offsets = s.tensor([0, 70, 70, 75, 75 + s.length, 85 + s.length])
    results = te_softmax.packed_attention(
        *s.among_others(75, 20), offsets, causal=True, **s.options
    )
    s.check(results, slice(75, -20))


@on_each_device(MODELS)
def test_chunks_without_a_cache(name, dtype, device):
    s = Sequence(name, dtype, device)
    q, k, v = (t[None] for t in s.qkv)
    for rows in s.chunks():
        results = s.attention(q[:, rows], k[:, : rows.stop], v[:, : rows.stop], causal=True)
        s.check([t[0] for t in results], rows=rows)


@on_each_device(MODELS)
def test_cached(name, dtype, device):
    s = Sequence(name, dtype, device)
    for batch, capacity in ((1, s.length), (3, 1500)):
        caches = [t.new_zeros(batch, t.shape[1], capacity, t.shape[2]) for t in s.qkv[1:]]
        for rows in s.chunks():
            lengths = s.tensor([rows.start, 900, 3][:batch])
            new = stacked([[t[rows] for t in s.qkv]] * batch)
            results = s.attention(*new, *caches, lengths, operator=te_softmax.cached_attention)
            s.check([t[0] for t in results], rows=rows)


@on_each_device(MODELS)
def test_paged(name, dtype, device):
    s = Sequence(name, dtype, device)
    for page_size, others in ((16, (1, 0)), (64, (1, 20)), (256, (0, 0))):
        table = torch.randperm(3 * 768 // page_size, device=device).view(3, -1)
        pages = [t.new_zeros(table.numel(), t.shape[1], page_size, t.shape[2]) for t in s.qkv[1:]]
        for rows in s.chunks():
            count = rows.stop - rows.start
            offsets = s.tensor([0, others[0], count, others[1]]).cumsum(0)
            state = table, s.tensor([700, rows.start, 5]), offsets
            new = s.among_others(*others, rows)
            results = te_softmax.paged_attention(*new, *pages, *state, **s.options)
            s.check(results, slice(others[0], others[0] + count), rows)


@on_each_device(["plain", "size-128"])
def test_one_head_alone(name, dtype, device):
    s = Sequence(name, dtype, device)
    alone = s.attention(*(t[None, :, -1:] for t in s.qkv), causal=True)
    reference.assert_same_results([t[0] for t in alone], [t[:, -1:] for t in s.wanted])


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["plain", "size-128", "extras", "size-20"])
def test_long_rows_that_a_decode_would_split(name, dtype):
    s = Sequence(name, dtype, "cuda", length=9000)
    caches = [pad(t.transpose(0, 1), (0, 0, 0, 216), value=math.nan)[None] for t in s.qkv[1:]]
    pages = [t[0].unflatten(1, (-1, 64)).transpose(0, 1).contiguous() for t in caches]
    table = torch.arange(len(pages[0]), device="cuda")[None]
    for first, count in ((8999, 1), (8192, 1), (4090, 16), (2047, 1), (5000, 300)):
        rows, lengths = slice(first, first + count), s.tensor([first])
        new = [t[rows] for t in s.qkv]
        cached = s.attention(
            *stacked([new]), *caches, lengths, operator=te_softmax.cached_attention
        )
        s.check([t[0] for t in cached], rows=rows)
        state = table, lengths, s.tensor([0, count])
        s.check(te_softmax.paged_attention(*new, *pages, *state, **s.options), rows=rows)


@pytest.mark.parametrize("name", ["plain", "size-20"])
def test_any_number_of_threads(name):
    s, threads = Sequence(name, torch.float32, "cpu"), torch.get_num_threads()
    torch.set_num_threads(threads % 3 + 1)
    try:
        s.check([t[0] for t in s.attention(*stacked([s.qkv]), causal=True)])
    finally:
        torch.set_num_threads(threads)


def test_hidden_keys_anywhere_on_the_cpu():
    s = Sequence("plain", torch.float32, "cpu")
    slots = torch.randperm(700)[: s.length].sort().values
    spread = [torch.randn(700, *t.shape[1:]).index_copy(0, slots, t) for t in s.qkv]
    mask = torch.zeros(700, dtype=torch.bool).index_fill(0, slots, True)
    s.check([t[0] for t in s.attention(*stacked([spread]), mask, causal=True)], slots)


@pytest.mark.parametrize("queries", [1, 200])
def test_one_kernel_serves_all(queries, dtype, device):
    q, k = (torch.randn(1, 2, n, 64, device=device).to(dtype) for n in (queries, 200))
    before = onnx_ops.kernel_launches()
    te_softmax.attention(q, k, k, invariant=True)
    launched = {name for name, count in onnx_ops.kernel_launches().items() if count > before[name]}
    has_tensor_cores = device == "cpu" or torch.cuda.get_device_capability() >= (8, 0)
    assert launched == {f"{device}_attention_{'invariant' if has_tensor_cores else 'general'}"}
