"""Attention in float32 beside SDPA's float32 back ends and the memory's rate, in microseconds."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend

import te_softmax
from harness.checks import assert_close
from harness.report import Report
from harness.tensors import normal
from harness.timing import Forward, device_us, with_fastest
from ops.shapes import DECODE, MORE_PREFILL, PREFILL
from peers.pytorch import sdpa

# Two float32 results differ by their sums' rounding. Operands rounded to TF32 would cost 2500.
UNITS = 256
# The math back end holds several copies of the scores.
MOST_SCORES = 2**30
# Large steps read over 100 MB.
LARGE_DECODE = [*DECODE[1:], (35, 32, 8, 1500, 128)]
SMALL_DECODE = [DECODE[0], (1, 32, 8, 2000, 128)]


def single(*shape: int) -> Tensor:
    return normal(*shape, dtype=torch.float32)


def prefill(shape: tuple[int, int, int, int, int, bool], backward: bool) -> dict[str, float]:
    """The efficient back end takes no shared heads, so SDPA gets k and v repeated beforehand."""
    batch, heads, kv_heads, length, size, causal = shape
    q, k, v = (single(batch, n, length, size) for n in (heads, kv_heads, kv_heads))
    repeated = q, *(t.repeat_interleave(heads // kv_heads, 1) for t in (k, v))
    for t in (q, k, v, *repeated):
        t.requires_grad_(backward)
    forwards: dict[str, Forward] = {"ours": lambda: te_softmax.attention(q, k, v, causal=causal)}
    backends = {"efficient": SDPBackend.EFFICIENT_ATTENTION, "math": SDPBackend.MATH}
    if batch * heads * length**2 > MOST_SCORES:
        del backends["math"]
    for name, backend in backends.items():
        forwards[name] = functools.partial(sdpa, backend, *repeated, is_causal=causal)
    grad = torch.randn_like(q)

    def results(name: str) -> Sequence[Tensor]:
        out = forwards[name]()
        inputs = (q, k, v) if name == "ours" else repeated
        return (out, *torch.autograd.grad(out, inputs, grad)) if backward else (out,)

    wanted = results("ours")
    for name in backends:
        for theirs, ours in zip(results(name), wanted, strict=True):
            assert_close(name, theirs.unflatten(1, (ours.shape[1], -1)).sum(2), ours, UNITS)
    return device_us({name: functools.partial(results, name) for name in forwards}, repeats=5)


@functools.cache
def bytes_per_microsecond() -> float:
    """What a copy reads and writes, when it is far larger than the L2 cache."""
    source, target = single(2**28), single(2**28)
    return 2 * source.nbytes / device_us({"copy": lambda: target.copy_(source)})["copy"]


def decode(batch: int, heads: int, kv_heads: int, cached: int, size: int) -> dict[str, float]:
    """The limit is reading the caches at the memory's rate. SDPA only reads."""
    q, k, v = (single(batch, n, 1, size) for n in (heads, kv_heads, kv_heads))
    caches = single(batch, kv_heads, cached, size), single(batch, kv_heads, cached, size)
    lengths = torch.full((batch,), cached - 1, device="cuda")
    rows = q.view(batch, kv_heads, -1, size)
    calls: dict[str, Forward] = {
        "ours": lambda: te_softmax.cached_attention(q, k, v, *caches, lengths),
        "efficient": lambda: sdpa(SDPBackend.EFFICIENT_ATTENTION, rows, *caches).reshape_as(q),
        "math": lambda: sdpa(SDPBackend.MATH, rows, *caches).reshape_as(q),
    }
    wanted = calls["ours"]()
    for name, call in calls.items():
        assert_close(name, call(), wanted, UNITS)
    return device_us(calls) | {"limit": 2 * caches[0].nbytes / bytes_per_microsecond()}


def main() -> None:
    report = Report(__doc__, torch.cuda.get_device_name())
    for work, backward in (("prefill", False), ("training", True)):
        for group, shapes in ((work, PREFILL), (f"more {work}", MORE_PREFILL)):
            rows = {f"{group} {shape}": with_fastest(prefill(shape, backward)) for shape in shapes}
            report.compare(rows, [("ours", "fastest")])
    for group, steps in (("large", LARGE_DECODE), ("small", SMALL_DECODE)):
        rows = {f"{group} decode {step}": decode(*step) for step in steps}
        report.compare(rows, [("ours", "limit")])


if __name__ == "__main__":
    main()
