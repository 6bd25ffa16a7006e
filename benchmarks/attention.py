"""Prefill and decode attention in fp16 beside PyTorch's SDPA back ends, in microseconds."""

from collections.abc import Callable
from statistics import geometric_mean
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

import te_softmax
from harness import Report, device_us

# batch, heads, key heads, length, head size, causal
PREFILL = [
    (32, 12, 12, 128, 64, False),
    (32, 16, 16, 512, 64, False),
    (8, 12, 12, 1024, 64, True),
    (4, 32, 8, 2048, 128, True),
    (2, 32, 8, 8192, 128, True),
]
# batch, heads, key heads, cached, head size
DECODE = [
    (1, 12, 12, 1024, 64),
    (32, 12, 12, 1024, 64),
    (1, 32, 8, 32768, 128),
    (32, 32, 8, 4096, 128),
]


def normal(*shape: int) -> Tensor:
    return torch.randn(shape, dtype=torch.float16, device="cuda")


def sdpa(backend: SDPBackend, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
    with sdpa_kernel(backend):
        return torch.nn.functional.scaled_dot_product_attention(
            q, k, v, enable_gqa=q.shape[1] != k.shape[1], **options
        )


def peers(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> dict[str, Callable[[], Tensor]]:
    return {
        "flash": lambda: sdpa(SDPBackend.FLASH_ATTENTION, q, k, v, **options),
        "cudnn": lambda: sdpa(SDPBackend.CUDNN_ATTENTION, q, k, v, **options),
    }


def prefill(
    batch: int, heads: int, kv_heads: int, length: int, size: int, causal: bool
) -> dict[str, float]:
    q, k, v = (normal(batch, n, length, size) for n in (heads, kv_heads, kv_heads))
    calls = {
        "ours": lambda: te_softmax.attention(q, k, v, causal=causal),
        **peers(q, k, v, is_causal=causal),
    }
    torch.testing.assert_close(calls["ours"](), calls["flash"](), atol=4e-3, rtol=4e-3)
    return device_us(calls)


def decode(batch: int, heads: int, kv_heads: int, cached: int, size: int) -> dict[str, float]:
    """Ours also appends the new token; the peers only read."""
    q, k, v = (normal(batch, n, 1, size) for n in (heads, kv_heads, kv_heads))
    caches = normal(batch, kv_heads, cached, size), normal(batch, kv_heads, cached, size)
    lengths = torch.full((batch,), cached - 1, device="cuda")
    calls = {
        "ours": lambda: te_softmax.cached_attention(q, k, v, *caches, lengths),
        **peers(q, *caches),
    }
    torch.testing.assert_close(calls["ours"](), calls["flash"](), atol=1e-3, rtol=4e-3)
    return device_us(calls)


def summarise(report: Report, rows: dict[str, dict[str, float]]) -> None:
    for case, times in rows.items():
        report.add(case, times)
    for peer in ("flash", "cudnn"):
        ratio = geometric_mean(times[peer] / times["ours"] for times in rows.values())
        print(f"  speed over {peer}: {ratio:.2f}")


def main() -> None:
    report = Report(__doc__, torch.cuda.get_device_name())
    summarise(report, {f"prefill {shape}": prefill(*shape) for shape in PREFILL})
    summarise(report, {f"decode {shape}": decode(*shape) for shape in DECODE})


if __name__ == "__main__":
    main()
