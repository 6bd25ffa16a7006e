"""Our operators under `torch.onnx.export(dynamo=False)`."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.onnx import symbolic_helper

from onnx_ops.graph.builder import Graph, Value
from onnx_ops.ops.table import OLDEST_OPSET
from onnx_ops.passes import CACHE_RULE
from te_softmax._runtime.abi import ONNX_TYPES
from te_softmax.exporting import translations


class TorchScriptGraph(Graph):
    """Wraps the context that a symbolic function is given."""

    def __init__(self, context: Any) -> None:
        if context.opset < OLDEST_OPSET:
            raise ValueError(
                f"opset_version is {context.opset}; te_softmax needs {OLDEST_OPSET} or later"
            )
        self._context = context

    def node(
        self,
        op_type: str,
        inputs: Sequence[Value],
        attributes: Mapping[str, Any],
        *,
        domain: str = "",
        outputs: int = 1,
    ) -> Sequence[Value]:
        typed = dict(_typed_attribute(name, value) for name, value in attributes.items())
        name = f"{domain}::{op_type}" if domain else op_type
        made = self._context.op(name, *inputs, outputs=outputs, **typed)
        results = [made] if outputs == 1 else list(made)
        if domain:
            # Each of our outputs has the first input's type and rank. Sizes would freeze axes.
            like = inputs[0].type()
            for result in results:
                result.setType(like if like.dim() is None else like.with_sizes([None] * like.dim()))
        return results

    def dtype(self, value: Value) -> int | None:
        return (
            ONNX_TYPES.get(value.type().dtype())
            if isinstance(value.type(), torch.TensorType)
            else None
        )

    def size(self, value: Value, axis: int) -> int | None:
        """Never known: a size on a traced value may be only the example's."""
        return None


def _typed_attribute(name: str, value: Any) -> tuple[str, Any]:
    if isinstance(value, np.ndarray):
        return f"{name}_t", torch.from_numpy(value)
    return f"{name}_{'f' if isinstance(value, float) else 'i'}", value


def _python_value(argument: Any, declared: Any) -> Any:
    """Tensors stay graph values. Everything else was a constant in the trace."""
    if symbolic_helper._is_none(argument):
        return None
    return (
        argument if "Tensor" in str(declared) else symbolic_helper._parse_arg(argument, "t").item()
    )


def _check_caches(context: Any) -> None:
    node = context.original_node
    for cache, present in zip(list(node.inputs())[3:5], list(node.outputs())[1:], strict=True):
        if cache.node().kind() not in ("prim::Param", node.kind()):
            raise ValueError(f"a cache is not an input of the model: {CACHE_RULE}")
        if not any(use.user.kind() in ("prim::Return", node.kind()) for use in present.uses()):
            raise ValueError(f"forward does not return a cache that it updates: {CACHE_RULE}")


def _adapted(operator: Any, translate: translations.Translation) -> Callable[..., Any]:
    types = [argument.type for argument in operator._schema.arguments]

    def symbolic(context: Any, *arguments: Any) -> Any:
        if translate is translations.cached_attention:
            _check_caches(context)
        outputs = translate(TorchScriptGraph(context), *map(_python_value, arguments, types))
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    return symbolic


def register() -> None:
    for operator, translate in translations.TRANSLATIONS.items():
        # Registered from the exporter's first opset on, so that an old one gets our message.
        torch.onnx.register_custom_op_symbolic(operator.name(), _adapted(operator, translate), 9)
