"""Runs steps for any number of threads, and has no thread of its own.

A thread that lacks tokens runs the next step, for everyone's requests. The others sleep until that
step ends. So little runs while nobody waits, and a single thread never hands anything over.

On a GPU most steps repeat the last with new tokens. Such a step is queued while the last one still
runs, and takes its tokens from there. So the GPU does not wait for Python.
"""

import os
import threading
import warnings
import weakref
from collections.abc import Generator
from typing import Protocol

from onnx_ops.generation.request import Call, Request
from onnx_ops.generation.sampling import Logits, bad_logit
from onnx_ops.generation.scheduler import Scheduler, Step
from onnx_ops.runtime.sessions import RUN_ERRORS

# Each row's next token, or -1 where the host must pick it; and log-probabilities, by row
Picks = tuple[list[int], dict[int, dict[int, float]]]
_ENGINES: "weakref.WeakSet[Engine]" = weakref.WeakSet()


class Repeater(Protocol):
    def repeat(self, step: Step) -> bool:
        """While the step runs: queues one of the tokens that it will pick, if that is possible."""


class Runner(Protocol):
    survives_fork: bool

    @property
    def repeater(self) -> Repeater | None: ...

    def start(self, step: Step) -> None:
        """Begins to compute the step's tokens."""

    def finish(self) -> Picks:
        """Waits for the oldest step. Its logits are valid unless another has been queued."""

    def logits(self, row: int) -> Logits: ...

    def forget(self) -> None:
        """Drops what it knows of any request."""


class Engine:
    def __init__(self, scheduler: Scheduler, runner: Runner) -> None:
        self.scheduler, self.runner = scheduler, runner
        self._turn = threading.Condition(threading.Lock())
        self._leader: int | None = None  # the thread that is running a step
        self._under_way: Step = []  # started, and not yet waited for
        self._is_in_doubt = False  # whether a step was cut short
        self._is_lost = False  # to a fork
        _ENGINES.add(self)

    def serve(self, call: Call) -> Generator[Request, None, None]:
        """Yields a request of the call whenever it may have another token. It never ends."""
        try:
            self.scheduler.arrivals.append(call)
            while True:
                while not call.news:
                    self._step_or_wait(call)
                request = call.news.popleft()
                if request.logits is not None:
                    request.pick(request.logits)
                    request.logits = None
                yield request
        finally:
            call.is_closed = True  # no lock: the garbage collector may get here within a step

    def _step_or_wait(self, call: Call) -> None:
        if self._is_lost:
            raise RuntimeError(
                "this Generator was on a GPU, or in the middle of a step, when the process forked; "
                "open a new one in the child, and for a GPU start the child with 'spawn'"
            )
        me = threading.get_ident()
        try:
            with self._turn:
                while self._leader is not None and not call.news:
                    self._turn.wait()
                if call.news:
                    return
                self._leader = me
            self._step()
        finally:
            if self._leader == me:
                with self._turn:
                    self._leader = None
                    self._turn.notify_all()

    def _step(self) -> None:
        """An interrupt in here ends this thread's call. The others lose only time."""
        if self._is_in_doubt:
            self._under_way = []
            self.scheduler.restart()
            self.runner.forget()
        self._is_in_doubt = True
        step = self._under_way or self.scheduler.plan()
        try:
            if step:
                self._run(step)
        except RUN_ERRORS as error:
            if not self.scheduler.fail(step, error):
                message = f"a step failed, and its requests run again in smaller ones: {error}"
                warnings.warn(message, stacklevel=1)
        else:
            self._is_in_doubt = False

    def _run(self, step: Step) -> None:
        scheduler, runner = self.scheduler, self.runner
        if not self._under_way:
            runner.start(step)
            for request, count in step:
                scheduler.pages.advance(request, count)
        repeater = runner.repeater
        repeats = repeater and scheduler.repeat(step) and repeater.repeat(step)
        self._under_way = step if repeats else []
        tokens, logprobs = runner.finish()
        for row, (request, _) in enumerate(step):
            if request.computed == len(request.tokens) and not request.is_done:
                self._give(request, row, tokens[row], logprobs.get(row))
                request.call.tell(request, scheduler.steps)
                if repeats and tokens[row] >= 0:
                    scheduler.pages.advance(request, 1)

    def _give(
        self, request: Request, row: int, token: int, logprobs: dict[int, float] | None
    ) -> None:
        if token >= 0:
            request.add(token, logprobs)
        elif self._under_way:  # which no request with a pick for the host is part of
            request.fail(bad_logit("a logit that is not finite"))
        elif request.call.logits_processor is not None:
            request.logits = self.runner.logits(row)  # for its own thread, so that no other waits
        else:
            try:
                request.pick(self.runner.logits(row))
            except FloatingPointError as error:
                request.fail(error)

    def _after_fork(self) -> None:
        self._is_lost |= self._leader is not None or not self.runner.survives_fork
        self._turn = threading.Condition(threading.Lock())


def _after_fork() -> None:
    for engine in _ENGINES:
        engine._after_fork()


os.register_at_fork(after_in_child=_after_fork)
