"""Times calls that take turns, on the GPU's clock or on the wall's."""

import functools
import statistics
import time
from collections.abc import Callable, Mapping

import torch
from torch.profiler import ProfilerActivity, profile

Call = Callable[[], object]
Forward = Callable[[], torch.Tensor]


@functools.cache
def _flush_buffer() -> torch.Tensor:
    return torch.zeros(2**15, 2**12, dtype=torch.uint8, device="cuda")


def device_us(calls: Mapping[str, Call], repeats: int = 10) -> dict[str, float]:
    """Each call's median GPU time: how long any of its kernels and copies ran, from the profiler.

    The calls take turns, so clock drift hits all alike. Before each, one kernel reads 128 MB,
    which empties the L2 cache and marks the boundary in the trace.
    """
    buffer = _flush_buffer()
    for call in [*calls.values()] * 2:
        call()
    torch.cuda.synchronize()
    with profile(activities=[ProfilerActivity.CUDA]) as trace:
        for call in [*calls.values()] * repeats:
            buffer.amax(1)
            torch.cuda.synchronize()
            call()
            torch.cuda.synchronize()
    events = [e for e in trace.events() if e.device_type == torch.autograd.DeviceType.CUDA]
    times: list[float] = []
    busy_until = 0.0
    for event in sorted(events, key=lambda e: e.time_range.start):
        if "reduce_kernel" in event.name and "unsigned char" in event.name:
            times.append(0.0)
        else:
            start, end = event.time_range.start, event.time_range.end
            times[-1] += max(end - max(start, busy_until), 0.0)
            busy_until = max(busy_until, end)
    if len(times) != len(calls) * repeats:
        raise RuntimeError(f"the trace holds {len(times)} calls, not {len(calls) * repeats}")
    return {name: statistics.median(times[i :: len(calls)]) for i, name in enumerate(calls)}


def with_fastest(times: dict[str, float]) -> dict[str, float]:
    return times | {"fastest": min(us for name, us in times.items() if name != "ours")}


def wall_us(calls: Mapping[str, Call], repeats: int) -> dict[str, float]:
    """Each call's median wall-clock time, over five turns. A call must finish its own work."""
    times: dict[str, list[float]] = {name: [] for name in calls}
    for name, call in [*calls.items()] * 5:
        call()
        for _ in range(max(repeats // 5, 1)):
            start = time.perf_counter()
            call()
            times[name].append(time.perf_counter() - start)
    return {name: 1e6 * statistics.median(samples) for name, samples in times.items()}
