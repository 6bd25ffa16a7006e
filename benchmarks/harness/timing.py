"""Checking, timing and reporting that the benchmarks share."""

import argparse
import csv
import functools
import os
import statistics
import time
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import onnxruntime as ort
import torch
from torch.profiler import ProfilerActivity, profile

from onnx_ops.runtime import native
from te_softmax._runtime.binding import bind

ort.set_default_logger_severity(3)

Call = Callable[[], object]
HALVES = {"fp16": torch.float16, "bf16": torch.bfloat16}


def assert_close(name: str, actual: torch.Tensor, wanted: torch.Tensor, units: int = 2) -> None:
    """Two results that are each rounded a few times differ by about one unit in the last place."""
    error = (actual.float() - wanted.float()).norm() / wanted.float().norm()
    if not error <= units * torch.finfo(wanted.dtype).eps:
        raise AssertionError(f"{name} is wrong: its relative error is {error:.2g}")


@functools.cache
def _flush_buffer() -> torch.Tensor:
    return torch.zeros(2**15, 2**12, dtype=torch.uint8, device="cuda")


def device_us(calls: Mapping[str, Call], repeats: int = 10) -> dict[str, float]:
    """Each call's median GPU time: the sum of its kernels and copies, from the profiler.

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
    for event in sorted(events, key=lambda e: e.time_range.start):
        if "reduce_kernel" in event.name and "unsigned char" in event.name:
            times.append(0.0)
        else:
            times[-1] += event.device_time
    if len(times) != len(calls) * repeats:
        raise RuntimeError(f"the trace holds {len(times)} calls, not {len(calls) * repeats}")
    return {name: statistics.median(times[i :: len(calls)]) for i, name in enumerate(calls)}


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


def host_megabytes(field: str = "VmRSS") -> float:
    """This process's resident memory, or with "VmHWM" the most that it has been."""
    return int(Path("/proc/self/status").read_text().split(f"{field}:")[1].split()[0]) * 1024e-6


def cpu_name() -> str:
    return f"{os.cpu_count()} CPU threads, {native.cpu_instructions()}"


def cpu_options() -> ort.SessionOptions:
    """Sessions take turns, and an idle one's threads must not spin against the others'."""
    options = ort.SessionOptions()
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return options


def bound_run(
    session: ort.InferenceSession,
    inputs: Mapping[str, torch.Tensor],
    outputs: Mapping[str, torch.Tensor],
) -> Call:
    """Runs a CUDA session on tensors that stay on the GPU."""
    assert session.get_providers()[0] == "CUDAExecutionProvider"
    binding = bind(session, inputs, outputs)
    return lambda: session.run_with_iobinding(binding)


class Report:
    """Prints rows of times, and writes them as CSV if asked to on the command line."""

    def __init__(self, description: str | None, machine: str, column: str = "microseconds") -> None:
        parser = argparse.ArgumentParser(description=description)
        parser.add_argument("--csv", type=Path, help="also write every time to this file")
        self._path, self._column = parser.parse_args().csv, column
        self._machine = f"{machine}; torch {torch.__version__}; onnxruntime {ort.__version__}"
        self._rows: list[dict[str, Any]] = []
        print(self._machine)

    def add(self, case: str, times: Mapping[str, float]) -> None:
        print(
            f"{case:<52}" + "  ".join(f"{name} {us:.1f}" for name, us in times.items()), flush=True
        )
        self._rows += [
            {"case": case, "what": name, self._column: round(us, 2), "machine": self._machine}
            for name, us in times.items()
        ]
        if self._path:
            with self._path.open("w", newline="") as file:
                writer = csv.DictWriter(file, list(self._rows[0]), lineterminator="\n")
                writer.writeheader()
                writer.writerows(self._rows)

    def compare(
        self, rows: Mapping[str, Mapping[str, float]], pairs: Iterable[tuple[str, str]]
    ) -> None:
        """Adds rows, and prints the speed of one contestant over another where both ran."""
        for case, times in rows.items():
            self.add(case, times)
        for ours, peer in pairs:
            if ratios := [times[peer] / times[ours] for times in rows.values() if peer in times]:
                mean = statistics.geometric_mean(ratios)
                print(f"  {ours} over {peer}: mean {mean:.2f}, least {min(ratios):.2f}")
