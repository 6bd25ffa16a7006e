"""Measures rows in worker processes, so that peers compile in parallel and a fault costs one row.

Every row runs twice in the same worker. First all run side by side, which compiles them, and those
times are dropped. Then each runs while the other workers are idle.
"""

import multiprocessing
import os
import queue
import traceback
from collections.abc import Callable, Generator, Mapping
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from typing import NamedTuple

import torch

Row = Callable[[], dict[str, float]]
MOST_WORKERS = 16


class Failure(NamedTuple):
    reason: str
    is_fatal: bool = False  # to the process: a CUDA context does not recover from a kernel's fault
    is_out_of_memory: bool = False


Outcome = dict[str, float] | Failure


def _use_one_core() -> None:
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
    torch.set_num_threads(1)


def _attempt(row: Row) -> Outcome:
    outcome: Outcome
    try:
        outcome = row()
    except AssertionError as error:
        outcome = Failure(str(error) or traceback.format_exc())
    except Exception as error:
        is_out_of_memory = isinstance(error, torch.OutOfMemoryError)
        outcome = Failure(traceback.format_exc(-2).strip(), is_out_of_memory=is_out_of_memory)
    if torch.cuda.is_initialized():
        try:
            torch.cuda.synchronize()
            torch.cuda.empty_cache()
        except RuntimeError as error:
            return Failure(str(error).splitlines()[0], is_fatal=True)
    return outcome


class _Worker:
    """One process, which starts with the first row and is replaced after a fatal one."""

    def __init__(self) -> None:
        self._pool: ProcessPoolExecutor | None = None

    def run(self, row: Row) -> Outcome:
        spawn = multiprocessing.get_context("spawn")
        self._pool = self._pool or ProcessPoolExecutor(1, spawn, _use_one_core)
        try:
            outcome = self._pool.submit(_attempt, row).result()
        except BrokenProcessPool:
            outcome = Failure("its process died", is_fatal=True)
        if isinstance(outcome, Failure) and outcome.is_fatal:
            self.close()
        return outcome

    def close(self) -> None:
        if self._pool:
            self._pool.shutdown()
        self._pool = None


def measure(rows: Mapping[str, Row]) -> Generator[Outcome, None, None]:
    """Yields each row's times in order, or why it has none. The rows must pickle."""
    count = min(len(rows), len(os.sched_getaffinity(0)), MOST_WORKERS)
    workers = [_Worker() for _ in range(count)]
    idle: queue.SimpleQueue[_Worker] = queue.SimpleQueue()
    for worker in workers:
        idle.put(worker)

    def rehearse(row: Row) -> tuple[_Worker, Outcome]:
        worker = idle.get()
        try:
            return worker, worker.run(row)
        finally:
            idle.put(worker)

    with ThreadPoolExecutor(count) as threads:
        try:
            rehearsals = list(threads.map(rehearse, rows.values()))
            for row, (worker, outcome) in zip(rows.values(), rehearsals, strict=True):
                has_failed = isinstance(outcome, Failure) and not outcome.is_out_of_memory
                yield outcome if has_failed else worker.run(row)
        finally:
            list(threads.map(_Worker.close, workers))
