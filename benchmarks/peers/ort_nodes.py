"""Attention as one node in ONNX Runtime: ours, and the runtime's own."""

from collections.abc import Mapping
from typing import Any

import torch
from onnx import helper
from torch import Tensor

import onnx_ops
from harness.sessions import bound_run
from harness.timing import Forward
from onnx_ops.graph.patterns import MICROSOFT
from onnx_ops.ops import table
from onnx_ops.ops.attention import TOKENS_FIRST
from onnx_ops.ops.schema import Operator
from te_softmax._runtime.abi import ONNX_TYPES

OPSETS = [
    helper.make_opsetid(domain, version)
    for domain, version in (("", 23), (MICROSOFT, 1), (table.DOMAIN, table.VERSION))
]


def declared(tensors: Mapping[str, Tensor]) -> list[Any]:
    return [
        helper.make_tensor_value_info(name, ONNX_TYPES[t.dtype], t.shape)
        for name, t in tensors.items()
    ]


def _node(
    domain: str,
    op_type: str,
    qkv: tuple[Tensor, ...],
    caches: tuple[Tensor, ...] = (),
    lengths: tuple[Tensor, ...] = (),
    **attributes: Any,
) -> Forward:
    """Takes and gives `[batch, heads, tokens, size]`, which the node sees with the tokens first."""
    q, k, v = (t.transpose(1, 2).contiguous() for t in qkv)
    out = torch.empty_like(q)
    rows = [t if domain == table.DOMAIN else t.flatten(2) for t in (q, k, v, out)]
    caches = tuple(cache.clone() for cache in caches)
    inputs = {f"x{i}": t for i, t in enumerate((*rows[:3], *caches, *lengths))}
    outputs = {f"y{i}": t for i, t in enumerate((rows[3], *caches))}
    node = helper.make_node(op_type, list(inputs), list(outputs), domain=domain, **attributes)
    graph = helper.make_graph([node], op_type, declared(inputs), declared(outputs))
    model = helper.make_model(graph, ir_version=10, opset_imports=OPSETS)
    run = bound_run(onnx_ops.session(model.SerializeToString(), device="cuda"), inputs, outputs)
    return lambda: (run(), out.transpose(1, 2))[1]


def _ours(operator: Operator, *tensors: tuple[Tensor, ...], **changes: int) -> Forward:
    attributes: dict[str, Any] = {
        **operator.neutral,
        "default_scale": 1,
        "perm": TOKENS_FIRST,
        **changes,
    }
    return _node(table.DOMAIN, operator.base_name, *tensors, **attributes)


def plain(q: Tensor, k: Tensor, v: Tensor, causal: bool) -> dict[str, Forward]:
    qkv, heads, kv_heads = (q, k, v), q.shape[1], k.shape[1]
    calls = {
        "ort-ours": _ours(table.ATTENTION, qkv, window_right=0 if causal else -1),
        "ort-attention-23": _node(
            "", "Attention", qkv, is_causal=int(causal), q_num_heads=heads, kv_num_heads=kv_heads
        ),
    }
    if heads == kv_heads:
        calls["ort-mha"] = _node(
            MICROSOFT, "MultiHeadAttention", qkv, num_heads=heads, unidirectional=int(causal)
        )
    return calls


def cached(
    qkv: tuple[Tensor, ...], caches: tuple[Tensor, ...], lengths: Tensor
) -> dict[str, Forward]:
    """Both append to caches of their own, in place."""
    totals = lengths.int() + qkv[0].shape[2]
    return {
        "ort-ours-cached": _ours(table.CACHED_ATTENTION, qkv, caches, (lengths,)),
        "ort-gqa": _node(
            MICROSOFT,
            "GroupQueryAttention",
            qkv,
            caches,
            (totals - 1, totals.max().cpu()[None]),
            num_heads=qkv[0].shape[1],
            kv_num_heads=qkv[1].shape[1],
        ),
    }
