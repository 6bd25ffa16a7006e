"""Each torch operator's arguments as an ONNX operator's, for either exporter and either form."""

from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from typing import Any, NoReturn

from onnx_ops.graph.builder import BOOL, Attribute, Graph, Value
from onnx_ops.ops import masks, table
from te_softmax._ops import arguments as _arguments
from te_softmax._ops import attention as _attention_ops
from te_softmax._ops import cached_attention as _cache_ops
from te_softmax._ops import softmax as _softmax_ops

FUSED: ContextVar[bool] = ContextVar("te_softmax_fused_export", default=False)


def _emit(
    g: Graph,
    operator: table.Operator,
    inputs: Mapping[str, Value | None],
    **attributes: Attribute,
) -> Sequence[Value]:
    return operator.emit(g, inputs, attributes, fused=FUSED.get())


def _band(left: int, right: int, top_left: bool) -> dict[str, Attribute]:
    return {"window_left": left, "window_right": right, "top_left": int(top_left)}


def _score(scale: float | None, softcap: float) -> dict[str, Attribute]:
    return {
        "scale": 1.0 if scale is None else float(scale),
        "default_scale": int(scale is None),
        "softcap": float(softcap),
    }


def softmax(g: Graph, *arguments: Any) -> Sequence[Value]:
    scores, mask, bias, seqlens, scale, left, right, top_left, heads, mask_hides = arguments
    if seqlens is not None:
        inputs = {"scores": scores, "seqlens": seqlens, "bias": bias}
        return _emit(g, table.PACKED_SOFTMAX, inputs, scale=float(scale), heads=heads)
    if mask is not None and mask_hides:
        mask = g.op("Not", g.cast(mask, BOOL))
    inputs = {"scores": scores, "mask": mask, "bias": bias}
    return _emit(g, table.SOFTMAX, inputs, scale=float(scale), **_band(left, right, top_left))


def softmax_dropout(g: Graph, *arguments: Any) -> NoReturn:
    raise _arguments.dropout_cannot_be_exported()


def triangle_slice(g: Graph, triangle: Value, scores: Value) -> Sequence[Value]:
    return [masks.triangle_slice(g, triangle, scores)]


def attention(g: Graph, *arguments: Any) -> Sequence[Value]:
    q, k, v, mask, bias, cu_seqlens_q, cu_seqlens_k, _, *options = arguments
    scale, left, right, top_left, softcap, dropout_p = options
    if dropout_p > 0:
        raise _arguments.dropout_cannot_be_exported()
    inputs, attributes = {"q": q, "k": k, "v": v}, _score(scale, softcap)
    if cu_seqlens_q is None:
        operator = table.ATTENTION
        inputs |= {"mask": mask, "bias": bias}
        attributes |= _band(left, right, top_left)
    else:
        operator = table.PACKED_ATTENTION
        inputs |= {"cu_seqlens_q": cu_seqlens_q, "cu_seqlens_k": cu_seqlens_k}
        attributes |= {"window_left": left, "window_right": right}
    # Only a backward pass reads the log-sum-exp, so the exporters drop what stands in for it.
    return [*_emit(g, operator, inputs, **attributes), g.real(0.0)]


def cached_attention(g: Graph, *arguments: Any) -> Sequence[Value]:
    *tensors, scale, left, softcap = arguments
    inputs = dict(zip(table.CACHED_ATTENTION.input_names(("mask", "bias")), tensors, strict=True))
    return _emit(g, table.CACHED_ATTENTION, inputs, **_score(scale, softcap), window_left=left)


Translation = Callable[..., Sequence[Value]]
TRANSLATIONS: dict[Any, Translation] = {
    _softmax_ops.softmax: softmax,
    _softmax_ops.softmax_dropout: softmax_dropout,
    _softmax_ops.triangle_slice: triangle_slice,
    _attention_ops.attention: attention,
    _cache_ops.cached_attention_functional: cached_attention,
}
