"""Transformer Engine's autograd functions, and its helpers for their ONNX symbolics."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

from torch import Tensor

from onnx_ops.graph.builder import FLOAT
from te_softmax._ops import arguments as _arguments
from te_softmax._ops import softmax
from te_softmax._ops.arguments import CAUSAL, FULL, Band
from te_softmax.compat.engine_releases import CAUSAL_TOP_LEFT
from te_softmax.compat.function import SoftmaxFunction
from te_softmax.compat.unfused import masked_call
from te_softmax.exporting import translations
from te_softmax.exporting.torchscript import TorchScriptGraph

_export_mode: ContextVar[bool] = ContextVar("te_softmax_onnx_export", default=False)


@contextlib.contextmanager
def onnx_export(enabled: bool = False) -> Iterator[None]:
    """Sets what `is_in_onnx_export_mode` returns. Export itself does not need it."""
    token = _export_mode.set(enabled)
    try:
        yield
    finally:
        _export_mode.reset(token)


def is_in_onnx_export_mode() -> bool:
    return _export_mode.get()


def fp32_compute(symbolic: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps `symbolic(g, input, ...)` in casts of its input to float32 and of its result back."""

    @functools.wraps(symbolic)
    def in_float32(g: Any, inp: Any, *args: Any, **kwargs: Any) -> Any:
        graph = TorchScriptGraph(g)
        return graph.cast_like(symbolic(g, graph.cast(inp, FLOAT), *args, **kwargs), inp)

    return in_float32


class _Scaled(SoftmaxFunction):
    @classmethod
    def apply(cls, *arguments: Any) -> Tensor:
        # A scale computed from a size must be a constant by the time `symbolic` sees it.
        return super().apply(*arguments[:-1], _arguments.number("scale", arguments[-1]))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return softmax.gradients(ctx, grad)["scores"], *[None] * (len(ctx.needs_input_grad) - 1)


def _symbolic(g: Any, inputs: Any, mask: Any, scale: float, band: Band) -> Any:
    return translations.softmax(TorchScriptGraph(g), masked_call(inputs, mask, scale, band))[0]


class ScaledSoftmax(_Scaled):
    """`apply(inputs, scale)`"""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, scale: float) -> Tensor:
        return SoftmaxFunction.run(ctx, masked_call(inputs, None, scale, FULL))

    @staticmethod
    def symbolic(g: Any, inputs: Any, scale: float) -> Any:
        return _symbolic(g, inputs, None, scale, FULL)


class ScaledMaskedSoftmax(_Scaled):
    """`apply(inputs, mask, scale)`"""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, mask: Tensor, scale: float) -> Tensor:
        return SoftmaxFunction.run(ctx, masked_call(inputs, mask, scale, FULL))

    @staticmethod
    def symbolic(g: Any, inputs: Any, mask: Any, scale: float) -> Any:
        return _symbolic(g, inputs, mask, scale, FULL)


class ScaledUpperTriangMaskedSoftmax(ScaledSoftmax):
    """`apply(inputs, scale)`: causal, with the first query at the first key."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, scale: float) -> Tensor:
        return SoftmaxFunction.run(ctx, masked_call(inputs, None, scale, CAUSAL_TOP_LEFT))

    @staticmethod
    def symbolic(g: Any, inputs: Any, scale: float) -> Any:
        return _symbolic(g, inputs, None, scale, CAUSAL_TOP_LEFT)


class ScaledAlignedCausalMaskedSoftmax(ScaledSoftmax):
    """`apply(inputs, scale)`: causal, with the last query at the last key."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, scale: float) -> Tensor:
        return SoftmaxFunction.run(ctx, masked_call(inputs, None, scale, CAUSAL))

    @staticmethod
    def symbolic(g: Any, inputs: Any, scale: float) -> Any:
        return _symbolic(g, inputs, None, scale, CAUSAL)
