"""Each torch operator's call as an ONNX operator's, for either exporter and either form."""

import functools
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

from onnx_ops.graph.builder import BOOL, Graph, Value
from onnx_ops.ops import masks, schema, table
from te_softmax._ops import arguments, attention, cached_attention
from te_softmax._ops import softmax as softmax_ops
from te_softmax._ops.softmax_with_sinks import softmax_with_sinks
from te_softmax._runtime.registry import Call, Operator

FUSED: ContextVar[bool] = ContextVar("te_softmax_fused_export", default=False)


def _emit(g: Graph, call: Call, operator: schema.Operator) -> Sequence[Value]:
    if call["dropout_p"]:
        raise arguments.dropout_cannot_be_exported()
    call = {**call, "default_scale": call["scale"] is None}
    inputs = {declared.name: call[declared.name] for declared in operator.tensors}
    attributes: dict[str, Any] = {
        name: type(neutral)(call[name])
        for name, neutral in operator.neutral.items()
        if call.get(name) is not None
    }
    return operator.emit(g, inputs, attributes, fused=FUSED.get())


def softmax(g: Graph, call: Call) -> Sequence[Value]:
    if call["mask"] is not None and call["mask_hides"]:
        call = {**call, "mask": g.op("Not", g.cast(call["mask"], BOOL))}
    return _emit(g, call, table.SOFTMAX if call["seqlens"] is None else table.PACKED_SOFTMAX)


def _attention(g: Graph, call: Call, with_lse: bool = False) -> Sequence[Value]:
    operator = table.ATTENTION if call["cu_seqlens_q"] is None else table.PACKED_ATTENTION
    # Only a backward pass reads the last result, so the exporters drop what stands in for it.
    return [*_emit(g, call, table.WITH_LSE[operator] if with_lse else operator), g.real(0.0)]


def _triangle_slice(g: Graph, call: Call) -> Sequence[Value]:
    return [masks.triangle_slice(g, call["triangle"], call["scores"])]


TRANSLATIONS: dict[Operator, Callable[[Graph, Call], Sequence[Value]]] = {
    softmax_ops.softmax: softmax,
    softmax_ops.softmax_dropout: softmax,
    softmax_with_sinks: lambda g, call: [*softmax(g, call), g.real(0.0)],
    softmax_ops.triangle_slice: _triangle_slice,
    attention.attention: _attention,
    attention.attention_with_lse: functools.partial(_attention, with_lse=True),
    **{
        operator: functools.partial(_emit, operator=family.declared)
        for operator, family in cached_attention.BY_FUNCTIONAL.items()
    },
}
