"""Steps on a cache: paged, mixed, in 8 bits and invariant, each beside the plain way."""

import functools
import random
from collections.abc import Sequence

import torch
from torch import Tensor

import te_softmax
from harness.checks import assert_close, assert_right, checked_us
from harness.tensors import normal
from harness.timing import Forward, device_us

DTYPE = torch.bfloat16


def in_pages(caches: Sequence[Tensor], page_size: int) -> list[Tensor]:
    """The keys' pages, the values' pages and their table. The pages are shuffled."""
    batch, _, capacity, _ = caches[0].shape
    order = torch.randperm(batch * capacity // page_size, device=caches[0].device)
    pages = [t.unflatten(2, (-1, page_size)).transpose(1, 2).flatten(0, 1)[order] for t in caches]
    return [*(t.contiguous() for t in pages), order.argsort().view(batch, -1).int()]


class Step:
    """Each sequence brings `tokens` new ones, after which it has `total`."""

    def __init__(
        self,
        batch: int,
        heads: int,
        kv_heads: int,
        total: int,
        size: int,
        tokens: int,
        dtype: torch.dtype = DTYPE,
    ) -> None:
        self.qkv = [normal(batch, tokens, n, size, dtype=dtype) for n in (heads, *[kv_heads] * 2)]
        capacity = -(-total // 256) * 256  # whole pages of every size
        self.caches = [normal(batch, kv_heads, capacity, size, dtype=dtype) for _ in "kv"]
        self.total, self.tokens = total, tokens
        self.lengths = self.qkv[0].new_full((batch,), total - tokens, dtype=torch.int32)

    def contiguous(self, invariant: bool = False) -> Forward:
        q, k, v = (t.transpose(1, 2) for t in self.qkv)
        k_cache, v_cache = self.caches
        return lambda: te_softmax.cached_attention(
            q, k, v, k_cache, v_cache, self.lengths, invariant=invariant
        )

    def paged(self, page_size: int) -> Forward:
        """The pages are copies, which lack the new tokens until the call itself writes them."""
        batch = len(self.lengths)
        offsets = (torch.arange(batch + 1) * self.tokens).to(self.lengths)
        packed = [t.flatten(0, 1) for t in self.qkv]
        given = *packed, *in_pages(self.caches, page_size), self.lengths, offsets
        attend = functools.partial(te_softmax.paged_attention, *given)
        return lambda: attend().unflatten(0, (batch, -1)).transpose(1, 2)

    def measure(self, calls: dict[str, Forward]) -> dict[str, float]:
        """The first call is contiguous, and is itself checked against plain PyTorch."""
        out = next(iter(calls.values()))()
        k, v = (cache[:, :, : self.total] for cache in self.caches)
        assert_right("ours", out, self.qkv[0].transpose(1, 2), k, v, causal=True)
        return checked_us(calls)


def paged(shape: Sequence[int], is_prompt: bool, page_sizes: Sequence[int]) -> dict[str, float]:
    batch, heads, kv_heads, total, size = shape
    step = Step(batch, heads, kv_heads, total, size, total if is_prompt else 1)
    calls = {f"pages-of-{n}": step.paged(n) for n in page_sizes}
    return step.measure({"contiguous": step.contiguous()} | calls)


def in_8_bits(shape: Sequence[int]) -> dict[str, float]:
    """A decode step in fp16 on pages of 64. Rounding changes its result by about a hundredth."""
    batch, heads, kv_heads, total, size = shape
    step = Step(batch, heads, kv_heads, total, size, tokens=1, dtype=torch.float16)
    *pages, table = in_pages(step.caches, 64)
    scales = [t.float().abs().amax(-1, keepdim=True) / 127 for t in pages]
    rounded = [(t / scale).round().to(torch.int8) for t, scale in zip(pages, scales, strict=True)]
    offsets = torch.arange(len(table) + 1).to(table)
    given = *(t.flatten(0, 1) for t in step.qkv), *rounded, table, step.lengths, offsets

    def narrow() -> Tensor:
        return te_softmax.paged_attention(*given, k_scales=scales[0], v_scales=scales[1])

    calls = {"16-bits": step.paged(64), "8-bits": narrow}
    assert_close("8-bits", narrow(), calls["16-bits"]()[:, :, 0], units=16)
    return device_us(calls)


def invariant(shape: Sequence[int]) -> dict[str, float]:
    batch, heads, kv_heads, total, size = shape
    step = Step(batch, heads, kv_heads, total, size, tokens=1)
    return step.measure({"default": step.contiguous(), "invariant": step.contiguous(True)})


def mixed(shape: Sequence[int], prompt: int = 2048, singles: int = 63) -> dict[str, float]:
    """One new prompt, and single tokens of sequences that hold from a tenth to twice as much."""
    heads, kv_heads, size = shape
    qkv = [normal(prompt + singles, n, size, dtype=DTYPE) for n in (heads, kv_heads, kv_heads)]
    caches = [normal(1 + singles, kv_heads, 2 * prompt, size, dtype=DTYPE) for _ in "kv"]
    *pages, table = in_pages(caches, 64)
    draw = random.Random(0)
    held = [draw.randrange(prompt // 10, 2 * prompt) for _ in range(singles)]
    lengths = torch.tensor([0, *held]).to(table)
    offsets = torch.tensor([0, *range(prompt, prompt + singles + 1)]).to(table)

    def call(first: int, end: int) -> Forward:
        own = offsets[first : end + 1]
        new = [t[int(own[0]) : int(own[-1])] for t in qkv]
        given = *new, *pages, table[first:end], lengths[first:end], own - own[0]
        return functools.partial(te_softmax.paged_attention, *given)

    together, apart = call(0, 1 + singles), (call(0, 1), call(1, 1 + singles))
    out = together()
    q, k, v = (t[None, :prompt].transpose(1, 2) for t in qkv)
    assert_right("one-call", out[None, :prompt].transpose(1, 2), q, k, v, causal=True)
    # Apart, so that the prompt's larger values do not hide an error in the single tokens.
    for part, separate in zip(out.split([prompt, singles]), apart, strict=True):
        assert_close("one-call", part, separate())
    return device_us({"one-call": together, "two-calls": lambda: [f() for f in apart]})
