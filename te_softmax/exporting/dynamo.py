"""Our operators under `torch.onnx.export(dynamo=True)`.

Its public hook is an argument that every caller would have to pass, so this uses its registry.
"""

from collections.abc import Callable
from typing import Any

import onnx_ir as ir

from onnx_ops.graph.builder import IrGraph
from onnx_ops.passes import CACHE_RULE
from te_softmax._ops import cached_attention
from te_softmax._runtime import private
from te_softmax._runtime.registry import Operator
from te_softmax.exporting.translations import TRANSLATIONS

_PRESENT = "te_softmax.is_present"


def _is_own_input(cache: ir.Value) -> bool:
    """True for a graph input, or for what an earlier call made of one."""
    producer = cache.producer()
    if producer is None:
        return cache.is_graph_input()
    if producer.op_type in ("Identity", "CastLike") and producer.inputs[0] is not None:
        return _is_own_input(producer.inputs[0])
    return bool(cache.meta.get(_PRESENT))


def _translation(operator: Operator) -> Callable[..., Any]:
    def translation(*arguments: Any) -> Any:
        tracer, call = private.dynamo_tracer(), operator.named(arguments)
        outputs = TRANSLATIONS[operator](IrGraph(tracer.nodes, tracer.opset.version), call)
        if family := cached_attention.BY_FUNCTIONAL.get(operator):
            for name, present in zip(family.caches, outputs[1:], strict=False):
                if not _is_own_input(call[name]):
                    raise ValueError(f"a cache is not an input of the model: {CACHE_RULE}")
                present.meta[_PRESENT] = True
        return outputs[0] if len(outputs) == 1 else outputs

    return translation


def register() -> dict[Any, Any]:
    """Returns what is left to pass as `custom_translation_table`."""
    table = {operator.overload: _translation(operator) for operator in TRANSLATIONS}
    if not private.has(private.register_translation):
        return table
    for overload, translation in table.items():
        private.register_translation(overload, no_compile=True)(translation)
    return {}
