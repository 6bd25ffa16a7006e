"""Prefill and decode attention beside PyTorch's and ONNX Runtime's own, in microseconds."""

from collections.abc import Iterator, Sequence
from functools import partial

import torch

import te_softmax
from harness import tables
from harness.checks import checked_us
from harness.tables import Table
from harness.tensors import HALVES, normal
from harness.timing import Forward
from ops.shapes import DECODE, MORE_DECODE, MORE_PREFILL, PREFILL
from peers import flash_4, ort_nodes
from peers.pytorch import flash_and_cudnn

RATIOS = [
    *[("ours", peer) for peer in ("flash", "cudnn", "flash-4")],
    *[("ort-ours", peer) for peer in ("ort-attention-23", "ort-mha")],
    ("ort-ours-cached", "ort-gqa"),
]


def prefill(
    batch: int, heads: int, kv_heads: int, length: int, size: int, causal: bool, dtype: torch.dtype
) -> dict[str, float]:
    q, k, v = (normal(batch, n, length, size, dtype=dtype) for n in (heads, kv_heads, kv_heads))
    calls = {
        "ours": lambda: te_softmax.attention(q, k, v, causal=causal),
        **flash_and_cudnn(q, k, v, is_causal=causal),
        **flash_4.calls(q, k, v, causal=causal),
        **ort_nodes.plain(q, k, v, causal),
    }
    if causal:
        empty = torch.zeros(batch, dtype=torch.int64, device="cuda")
        calls |= ort_nodes.cached((q, k, v), (torch.zeros_like(k),) * 2, empty)
    return checked_us(calls)


def decode(
    totals: Sequence[int],
    heads: int,
    kv_heads: int,
    size: int,
    dtype: torch.dtype,
    tokens: int = 1,
    capacity: int | None = None,
) -> dict[str, float]:
    """`totals` count the new tokens. SDPA only reads, and its flash back end takes no mask."""
    batch, longest = len(totals), max(totals)
    q, k, v = (normal(batch, n, tokens, size, dtype=dtype) for n in (heads, kv_heads, kv_heads))
    k_cache, v_cache = (
        normal(batch, kv_heads, capacity or longest, size, dtype=dtype) for _ in "kv"
    )
    lengths = torch.tensor(totals, device="cuda") - tokens
    calls: dict[str, Forward] = {
        "ours": lambda: te_softmax.cached_attention(q, k, v, k_cache, v_cache, lengths)
    }
    filled = q, k_cache[:, :, :longest], v_cache[:, :, :longest]
    if tokens == 1 and min(totals) == longest:
        calls |= flash_and_cudnn(*filled)
    else:
        positions = lengths[:, None, None, None] + torch.arange(tokens, device="cuda")[:, None]
        mask = torch.arange(longest, device="cuda") <= positions
        calls["cudnn"] = flash_and_cudnn(*filled, attn_mask=mask)["cudnn"]
    if tokens == 1 or batch == 1:  # GroupQueryAttention refuses the rest
        calls |= ort_nodes.cached((q, k, v), (k_cache, v_cache), lengths)
    return checked_us(calls)


def tables_in(name: str, dtype: torch.dtype) -> Iterator[Table]:
    for group, shapes in (("prefill", PREFILL), ("more prefill", MORE_PREFILL)):
        rows = {f"{group} {name} {shape}": partial(prefill, *shape, dtype) for shape in shapes}
        yield Table(rows, RATIOS)
    for group, steps in (("decode", DECODE), ("more decode", MORE_DECODE)):
        rows = {
            f"{group} {name} {(b, h, kv, n, d)}": partial(decode, [n] * b, h, kv, d, dtype)
            for b, h, kv, n, d in steps
        }
        yield Table(rows, RATIOS)
    rows = {}
    for b, h, kv, cached, d in DECODE[1:3]:
        for tokens in (2, 4, 8):
            row = partial(decode, [cached] * b, h, kv, d, dtype, tokens)
            rows[f"{tokens} tokens {name} {(b, h, kv, cached, d)}"] = row
    rows[f"ragged {name}"] = partial(decode, [16000] + [500] * 31, 32, 8, 128, dtype)
    for b, h, kv, _, d in DECODE:
        for capacity in (1024, 32768):
            row = partial(decode, [1000] * b, h, kv, d, dtype, capacity=capacity)
            rows[f"1000 of {capacity} {name} {(b, h, kv, d)}"] = row
    yield Table(rows)


def all_tables() -> Iterator[Table]:
    for name, dtype in HALVES.items():
        yield from tables_in(name, dtype)


if __name__ == "__main__":
    flash_4.say_if_missing()
    tables.main(__doc__, list(all_tables()))
