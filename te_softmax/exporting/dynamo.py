"""Our operators under `torch.onnx.export(dynamo=True)`.

Its public hook is an argument that every caller would have to pass, so this uses its registry.
"""

from collections.abc import Callable
from typing import Any

import onnx_ir as ir
from torch.onnx._internal.exporter import _core
from torch.onnx._internal.exporter._torchlib._torchlib_registry import onnx_impl

from onnx_ops.graph.builder import IrGraph
from onnx_ops.passes import CACHE_RULE
from te_softmax.exporting import translations

_PRESENT = "te_softmax.is_present"


def _is_own_input(cache: ir.Value) -> bool:
    """True for a graph input, or for what an earlier call made of one."""
    producer = cache.producer()
    if producer is None:
        return cache.is_graph_input()
    if producer.op_type in ("Identity", "CastLike") and producer.inputs[0] is not None:
        return _is_own_input(producer.inputs[0])
    return bool(cache.meta.get(_PRESENT))


def _adapted(translate: translations.Translation) -> Callable[..., Any]:
    def translation(*arguments: Any) -> Any:
        tracer = _core.current_tracer
        assert tracer is not None
        outputs = translate(IrGraph(tracer.nodes, tracer.opset.version), *arguments)
        if translate is translations.cached_attention:
            if not all(map(_is_own_input, arguments[3:5])):
                raise ValueError(f"a cache is not an input of the model: {CACHE_RULE}")
            for present in outputs[1:]:
                present.meta[_PRESENT] = True
        return outputs[0] if len(outputs) == 1 else outputs

    return translation


def register() -> None:
    for operator, translate in translations.TRANSLATIONS.items():
        onnx_impl(operator, no_compile=True)(_adapted(translate))
