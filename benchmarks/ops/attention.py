"""Prefill and decode attention beside PyTorch's and ONNX Runtime's own, in microseconds."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

import ort_nodes
import te_softmax
from harness import HALVES, Report, assert_close, device_us
from ort_nodes import Forward

# batch, heads, key heads, length, head size, causal
PREFILL = [
    (32, 12, 12, 128, 64, False),
    (32, 16, 16, 512, 64, False),
    (8, 12, 12, 1024, 64, True),
    (4, 32, 8, 2048, 128, True),
    (2, 32, 8, 8192, 128, True),
]
MORE_PREFILL = [
    (1, 12, 12, 384, 64, False),
    (64, 12, 12, 197, 64, False),
    (4, 16, 16, 4096, 64, False),
    (16, 14, 2, 700, 64, True),
    (16, 16, 16, 256, 128, False),
    (8, 16, 16, 512, 128, True),
    (1, 28, 4, 3000, 128, True),
    (2, 8, 4, 4096, 256, True),
]
# batch, heads, key heads, cached, head size
DECODE = [
    (1, 12, 12, 1024, 64),
    (32, 12, 12, 1024, 64),
    (1, 32, 8, 32768, 128),
    (32, 32, 8, 4096, 128),
]
MORE_DECODE = [
    (1, 32, 8, 2000, 128),
    (5, 14, 2, 9000, 64),
    (35, 32, 8, 1500, 128),
    (256, 12, 12, 100, 64),
    (2, 32, 1, 16384, 128),
]
RATIOS = [
    *[("ours", peer) for peer in ("flash", "cudnn")],
    *[("ort-ours", peer) for peer in ("ort-attention-23", "ort-mha")],
    ("ort-ours-cached", "ort-gqa"),
]


def normal(*shape: int, dtype: torch.dtype = torch.float16) -> Tensor:
    return torch.randn(shape, dtype=dtype, device="cuda")


def sdpa(backend: SDPBackend, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
    with sdpa_kernel(backend):
        return torch.nn.functional.scaled_dot_product_attention(
            q, k, v, enable_gqa=q.shape[1] != k.shape[1], **options
        )


def peers(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> dict[str, Forward]:
    return {
        "flash": lambda: sdpa(SDPBackend.FLASH_ATTENTION, q, k, v, **options),
        "cudnn": lambda: sdpa(SDPBackend.CUDNN_ATTENTION, q, k, v, **options),
    }


def assert_agree(calls: Mapping[str, Forward]) -> None:
    """With the first, which is ours."""
    wanted = next(iter(calls.values()))()
    for name, call in calls.items():
        assert_close(name, call(), wanted)


def checked_us(calls: Mapping[str, Forward]) -> dict[str, float]:
    assert_agree(calls)
    return device_us(calls)


def prefill(
    batch: int, heads: int, kv_heads: int, length: int, size: int, causal: bool, dtype: torch.dtype
) -> dict[str, float]:
    q, k, v = (normal(batch, n, length, size, dtype=dtype) for n in (heads, kv_heads, kv_heads))
    calls = {
        "ours": lambda: te_softmax.attention(q, k, v, causal=causal),
        **peers(q, k, v, is_causal=causal),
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
        calls |= peers(*filled)
    else:
        positions = lengths[:, None, None, None] + torch.arange(tokens, device="cuda")[:, None]
        mask = torch.arange(longest, device="cuda") <= positions
        calls["cudnn"] = peers(*filled, attn_mask=mask)["cudnn"]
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
