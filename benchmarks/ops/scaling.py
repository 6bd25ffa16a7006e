"""Time and peak memory at a usual length and at ten times that, on the GPU if there is one.

The memory includes the inputs.
"""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

import te_softmax
from harness.machine import cpu_name, host_megabytes
from harness.report import Report
from harness.timing import Call, device_us, wall_us

ON_GPU = torch.cuda.is_available()
DEVICE, USUAL = ("cuda", 8192) if ON_GPU else ("cpu", 2048)
HEADS = 16 if ON_GPU else 4


def normal(*shape: int) -> torch.Tensor:
    return torch.randn(shape, dtype=torch.float16 if ON_GPU else torch.float32, device=DEVICE)


def training(length: int, **options: Any) -> Call:
    qkv = [normal(1, HEADS, length, 128).requires_grad_() for _ in range(3)]
    return lambda: torch.autograd.grad(te_softmax.attention(*qkv, **options), qkv, qkv[0])


def packed(length: int) -> Call:
    qkv = [normal(4 * length, HEADS, 128) for _ in range(3)]
    offsets = torch.arange(0, 4 * length + 1, 512, device=DEVICE)
    return lambda: te_softmax.packed_attention(qkv[0], qkv[1], qkv[2], offsets)


def decode(length: int) -> Call:
    tensors = [normal(4, HEADS, rows, 128) for rows in (1, 1, 1, length, length)]
    arguments: list[Any] = [*tensors, torch.full((4,), length - 1, device=DEVICE)]
    return lambda: te_softmax.cached_attention(*arguments)


def softmax(length: int) -> Call:
    return functools.partial(te_softmax.softmax, normal(4096, length))


JOBS: dict[str, Callable[[int], Call]] = {
    "causal training": functools.partial(training, causal=True),
    "training with a window of 512": functools.partial(training, window=(511, 0)),
    "packed sequences of 512": packed,
    "decode": decode,
    "softmax": softmax,
}


def measure(job: Callable[[int], Call], length: int) -> dict[str, float]:
    if ON_GPU:
        torch.cuda.reset_peak_memory_stats()
        before, call = torch.cuda.memory_allocated(), job(length)
        call()
        peak = (torch.cuda.max_memory_allocated() - before) / 1e6
        return device_us({"microseconds": call}, repeats=3) | {"megabytes": peak}
    Path("/proc/self/clear_refs").write_text("5")  # forgets the peak
    start, call = host_megabytes(), job(length)
    call()
    peak = host_megabytes("VmHWM") - start
    return wall_us({"microseconds": call}, repeats=1) | {"megabytes": peak}


def main() -> None:
    report = Report(__doc__, torch.cuda.get_device_name() if ON_GPU else cpu_name(), column="value")
    for name, job in JOBS.items():
        for length in (USUAL, 10 * USUAL):
            report.add(f"{name}, {length}", measure(job, length))


if __name__ == "__main__":
    main()
