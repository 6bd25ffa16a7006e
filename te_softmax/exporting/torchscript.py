"""Our operators under `torch.onnx.export(dynamo=False)`."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from onnx_ops.graph.builder import Graph, Value
from onnx_ops.ops.table import OLDEST_OPSET, VARIANTS
from onnx_ops.passes import CACHE_RULE
from te_softmax._ops import cached_attention
from te_softmax._runtime import private
from te_softmax._runtime.abi import ONNX_TYPES
from te_softmax._runtime.registry import Operator
from te_softmax.exporting.translations import TRANSLATIONS


class TorchScriptGraph(Graph):
    """Wraps the context that a symbolic function is given."""

    def __init__(self, context: Any) -> None:
        if context.opset < OLDEST_OPSET:
            raise ValueError(
                f"opset_version is {context.opset}; te_softmax needs {OLDEST_OPSET} or later"
            )
        self._context, self.opset = context, context.opset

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
            _set_types(op_type, inputs, results)
        return results

    def dtype(self, value: Value) -> int | None:
        declared = value.type()
        return ONNX_TYPES.get(declared.dtype()) if declared.kind() == "TensorType" else None

    def size(self, value: Value, axis: int) -> int | None:
        """Never known: a size on a traced value may be only the example's."""
        return None


def _set_types(op_type: str, inputs: Sequence[Value], outputs: Sequence[Value]) -> None:
    """The element types and ranks of a fused node's outputs. Sizes would freeze axes."""
    operator = VARIANTS[op_type][0]
    likes = operator.typed_like(inputs)
    for name, output, like in zip(operator.outputs, outputs, [*likes, inputs[0]], strict=False):
        kind = like.type().with_dtype(torch.float32) if name == "lse" else like.type()
        if (rank := kind.dim()) is not None:
            kind = kind.with_sizes([None] * (rank - (name == "lse")))
        output.setType(kind)


def _typed_attribute(name: str, value: Any) -> tuple[str, Any]:
    if isinstance(value, np.ndarray):
        return f"{name}_t", torch.from_numpy(value)
    return f"{name}_{'f' if isinstance(value, float) else 'i'}", value


def _check_caches(family: cached_attention.Family, node: Any) -> None:
    call, presents = family.functional.named(list(node.inputs())), list(node.outputs())
    writers = [operator.overload.name() for operator in cached_attention.BY_FUNCTIONAL]
    for name, present in zip(family.caches, presents[1:], strict=False):
        if call[name].node().kind() not in ("prim::Param", *writers):
            raise ValueError(f"a cache is not an input of the model: {CACHE_RULE}")
        if not any(use.user.kind() in ("prim::Return", *writers) for use in present.uses()):
            raise ValueError(f"forward does not return a cache that it updates: {CACHE_RULE}")


def _symbolic(operator: Operator) -> Callable[..., Any]:
    def python_value(name: str, argument: Any) -> Any:
        """Tensors stay graph values. Everything else was a constant in the trace."""
        if private.is_none(argument):
            return None
        is_tensor = name in operator.tensors
        return argument if is_tensor else private.parse_argument(argument, "t").item()

    def symbolic(context: Any, *arguments: Any) -> Any:
        if family := cached_attention.BY_FUNCTIONAL.get(operator):
            _check_caches(family, context.original_node)
        call = operator.named(list(map(python_value, operator.names, arguments)))
        outputs = TRANSLATIONS[operator](TorchScriptGraph(context), call)
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    return symbolic


def register() -> None:
    if private.has(private.register_symbolic):
        for operator in TRANSLATIONS:
            # From the exporter's first opset on, so that an old one gets our message.
            private.register_symbolic(operator.overload.name(), _symbolic(operator), 9)
