"""Lets an exporter answer the attention calls of the model that it is running."""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

from te_softmax._runtime.registry import Call

Interceptor = Callable[[Call], Any]
CURRENT: ContextVar[Interceptor | None] = ContextVar("te_softmax_interceptor", default=None)


@contextlib.contextmanager
def intercepted(interceptor: Interceptor | None) -> Iterator[None]:
    token = CURRENT.set(interceptor)
    try:
        yield
    finally:
        CURRENT.reset(token)


def options_of(call: Call) -> dict[str, Any]:
    """The keywords that every attention takes, as the call had them."""
    sides = call["window_left"], call["window_right"]
    return {
        "window": tuple(None if side < 0 else side for side in sides),
        "softcap": call["softcap"] or None,
        **{name: call[name] for name in ("scale", "sinks", "alibi_slopes", "invariant")},
    }
