"""Attention off the plain path: masks, biases, wide heads, score variants, pages and invariance.

In bfloat16 and microseconds. q, k and v have their tokens first in memory, as a model's do.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend

import te_softmax
from harness import tables
from harness.checks import assert_right, checked_steps, checked_us
from harness.tables import Table
from harness.tensors import normal
from harness.timing import Forward, device_us, with_fastest
from ops import masks, paging, shapes
from peers import flash_4, flex
from peers.pytorch import sdpa

Times = dict[str, float]
Inputs = tuple[Tensor, Tensor, Tensor]
DTYPE = torch.bfloat16
# Scores of unit size hardly feel a cap of 50, and the check would pass without it.
CAPPED_SCORES = 4.0


def inputs(shape: Sequence[int], backward: bool, scores: float = 1, values: int = 0) -> Inputs:
    """`scores` is their standard deviation, and `values` the values' size if not the keys'."""
    batch, heads, kv_heads, length, size = shape
    q = normal(batch, length, heads, size, dtype=DTYPE) * scores
    k, v = (normal(batch, length, kv_heads, n, dtype=DTYPE) for n in (size, values or size))
    q, k, v = (t.transpose(1, 2).requires_grad_(backward) for t in (q, k, v))
    return q, k, v


def cudnn(qkv: Inputs, **options: Any) -> Forward:
    return partial(sdpa, SDPBackend.CUDNN_ATTENTION, *qkv, **options)


def beside(peers: Mapping[str, Forward], qkv: Inputs, **options: Any) -> Times:
    ours: Callable[[], Any] = partial(te_softmax.attention, *qkv, **options)
    calls = {"ours": ours, **peers}
    times = device_us(checked_steps(calls, qkv)) if qkv[0].requires_grad else checked_us(calls)
    return with_fastest(times) if len(peers) > 1 else times


def sparse(kind: Callable[..., flex.Rule], case: Sequence[Any], backward: bool) -> Times:
    *shape, setting = case
    batch, length = shape[0], shape[3]
    qkv, rule = inputs(shape, backward), kind(batch, length, setting)
    return beside(flex.calls(*qkv, rule), qkv, mask=masks.dense(rule, batch, length))


def full_bias(shape: Sequence[int], backward: bool) -> Times:
    qkv, bias = inputs(shape, backward), normal(1, shape[1], shape[3], shape[3], dtype=DTYPE)
    return beside({"cudnn": cudnn(qkv, attn_mask=bias)}, qkv, bias=bias)


def random_mask(shape: Sequence[int], backward: bool) -> Times:
    """SDPA turns a boolean mask into a bias at every call, so cuDNN also gets that bias ready."""
    qkv, mask = inputs(shape, backward), normal(shape[0], 1, shape[3], shape[3]) > 0
    ready = torch.where(mask, 0, -torch.inf).to(DTYPE)
    peers = {"cudnn": cudnn(qkv, attn_mask=mask), "cudnn-ready": cudnn(qkv, attn_mask=ready)}
    return beside(peers, qkv, mask=mask)


def wide(values: int, shape: Sequence[int], backward: bool) -> Times:
    qkv = inputs(shape, backward, values=values)
    peers = {"cudnn": cudnn(qkv, is_causal=True)} | flash_4.calls(*qkv, causal=True)
    return beside(peers, qkv, causal=True)


def long(case: Sequence[Any], backward: bool) -> Times:
    *shape, causal = case
    qkv = inputs(shape, backward)
    peers = {"cudnn": cudnn(qkv, is_causal=causal)} | flash_4.calls(*qkv, causal=causal)
    return beside(peers, qkv, causal=causal)


def long_capped(case: Sequence[Any], backward: bool) -> Times:
    *shape, cap = case
    qkv, options = inputs(shape, backward, CAPPED_SCORES), {"causal": True, "softcap": cap}
    return beside(flash_4.calls(*qkv, **options), qkv, **options)


def over_plain(keyword: str, shape: Sequence[int]) -> Times:
    """A causal pass with one more keyword. Both are checked against plain PyTorch."""
    qkv, heads = inputs(shape, False, CAPPED_SCORES if keyword == "softcap" else 1), shape[1]
    value = {
        "softcap": 50.0,
        "alibi_slopes": torch.logspace(-8 / heads, -8, heads, 2, device=qkv[0].device),
        "sinks": torch.linspace(0, 4, heads, device=qkv[0].device),
        "invariant": True,
    }[keyword]
    variants: dict[str, dict[str, Any]] = {"ours": {keyword: value}, "plain": {}}
    calls = {}
    for name, options in variants.items():
        calls[name] = partial(te_softmax.attention, *qkv, causal=True, **options)
        options.pop("invariant", None)
        assert_right(name, calls[name](), *qkv, causal=True, **options)
    return device_us(calls)


def table(
    name: str, row: Callable[[Any], Times], cases: Sequence[Any], *ratios: tuple[str, str]
) -> Table:
    return Table({f"{name} {case}": partial(row, case) for case in cases}, ratios)


def all_tables() -> Iterator[Table]:
    """Those that compile longest come first."""
    for work, backward in (("training", True), ("forward", False)):
        for name, row, cases, peers in (
            ("documents", partial(sparse, masks.documents), shapes.DOCUMENTS, ["fastest"]),
            ("window", partial(sparse, masks.window), shapes.WINDOWS, ["fastest"]),
            ("blocks", partial(sparse, masks.blocks), shapes.BLOCKS, ["fastest"]),
            ("head 256", partial(wide, 256), shapes.HEAD_256, ["cudnn", "fastest"]),
            ("head 192/128", partial(wide, 128), shapes.HEAD_192, ["cudnn", "fastest"]),
            ("full bias", full_bias, shapes.FULL_MATRIX, ["cudnn"]),
            ("random mask", random_mask, shapes.FULL_MATRIX, ["cudnn", "fastest"]),
        ):
            ratios = [("ours", peer) for peer in peers]
            yield table(f"{name} {work}", partial(row, backward=backward), cases, *ratios)
    ratios = [("ours", "cudnn"), ("ours", "flash-4")]
    yield table("long training", partial(long, backward=True), shapes.LONG, *ratios)
    row = partial(long_capped, backward=True)
    yield table("long softcap training", row, shapes.LONG_CAPPED, ("ours", "flash-4"))

    for keyword, cases in shapes.OVER_PLAIN.items():
        yield table(f"{keyword} forward", partial(over_plain, keyword), cases, ("ours", "plain"))

    for name, cases, sizes in (
        ("decode", shapes.DECODE, (16, 64, 256)),
        ("prefill", shapes.CAUSAL, (16, 64)),
    ):
        row = partial(paging.paged, is_prompt=name == "prefill", page_sizes=sizes)
        yield table(f"paged {name}", row, cases, *[(f"pages-of-{n}", "contiguous") for n in sizes])
    yield table("paged mixed", paging.mixed, shapes.MIXED, ("one-call", "two-calls"))
    yield table("paged int8", paging.in_8_bits, shapes.INT8_DECODE, ("8-bits", "16-bits"))
    for batch in (32, 1):
        steps = [(batch, *step) for step in shapes.INVARIANT_DECODE]
        yield table("invariant decode", paging.invariant, steps, ("invariant", "default"))


if __name__ == "__main__":
    flash_4.say_if_missing()
    tables.main(__doc__, list(all_tables()))
