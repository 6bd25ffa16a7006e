"""Prefill and decode attention beside PyTorch's and ONNX Runtime's own, in microseconds."""

from collections.abc import Sequence

import torch

import te_softmax
from harness.checks import checked_us
from harness.report import Report
from harness.tensors import HALVES, normal
from harness.timing import Forward
from ops.shapes import DECODE, MORE_DECODE, MORE_PREFILL, PREFILL
from peers import ort_nodes
from peers.pytorch import flash_and_cudnn

RATIOS = [
    *[("ours", peer) for peer in ("flash", "cudnn")],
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


def run(report: Report, name: str, dtype: torch.dtype) -> None:
    for group, shapes in (("prefill", PREFILL), ("more prefill", MORE_PREFILL)):
        rows = {f"{group} {name} {shape}": prefill(*shape, dtype) for shape in shapes}
        report.compare(rows, RATIOS)
    for group, steps in (("decode", DECODE), ("more decode", MORE_DECODE)):
        rows = {
            f"{group} {name} {(b, h, kv, cached, d)}": decode([cached] * b, h, kv, d, dtype)
            for b, h, kv, cached, d in steps
        }
        report.compare(rows, RATIOS)
    for b, h, kv, cached, d in DECODE[1:3]:
        for tokens in (2, 4, 8):
            times = decode([cached] * b, h, kv, d, dtype, tokens)
            report.add(f"{tokens} tokens {name} {(b, h, kv, cached, d)}", times)
    report.add(f"ragged {name}", decode([16000] + [500] * 31, 32, 8, 128, dtype))
    for b, h, kv, _, d in DECODE:
        for capacity in (1024, 32768):
            times = decode([1000] * b, h, kv, d, dtype, capacity=capacity)
            report.add(f"1000 of {capacity} {name} {(b, h, kv, d)}", times)


def main() -> None:
    report = Report(__doc__, torch.cuda.get_device_name())
    for name, dtype in HALVES.items():
        run(report, name, dtype)


if __name__ == "__main__":
    main()
