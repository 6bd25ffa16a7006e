"""ONNX models that the tests write or change by hand."""

import onnx
import torch
from onnx import helper

from onnx_ops.ops import table
from support.reference import in_8_bits
from te_softmax._runtime.abi import ONNX_TYPES


def handmade(op_type, inputs, **changes):
    """A model of one fused node that declares no shapes, as a foreign file might."""
    operator = table.VARIANTS[op_type][0]
    attributes = {k: v for k, v in {**operator.neutral, **changes}.items() if v is not None}
    ins = [
        helper.make_tensor_value_info(f"x{i}", ONNX_TYPES[t.dtype], None)
        for i, t in enumerate(inputs)
    ]
    types = [*(t.dtype for t in operator.typed_like(inputs)), torch.float32]
    outs = [
        helper.make_tensor_value_info(name, ONNX_TYPES[dtype], None)
        for name, dtype in zip(operator.outputs, types, strict=False)
    ]
    node = helper.make_node(
        op_type, [i.name for i in ins], operator.outputs, domain="te_softmax", **attributes
    )
    opsets = [helper.make_opsetid("", 18), helper.make_opsetid("te_softmax", 1)]
    return helper.make_model(
        helper.make_graph([node], "g", ins, outs), ir_version=10, opset_imports=opsets
    ).SerializeToString()


def node_inputs(op_type):
    """Small random inputs for a node of this type, by name."""
    operator, given = table.VARIANTS[op_type]
    torch.manual_seed(0)
    tokens = (3, 2, 8) if "tokens" in operator.tensors[0].axes else (1, 2, 3, 8)
    tensors = {name: torch.randn(tokens) for name in ("q", "k", "v")}
    tensors |= {name: torch.randn(1, 2, 16, 8) for name in operator.caches}
    if "k_scales" in operator.caches:
        for x in "kv":
            tensors[f"{x}_pages"], tensors[f"{x}_scales"] = in_8_bits(tensors[f"{x}_pages"])
    tensors |= dict.fromkeys(("cu_seqlens", "cu_seqlens_q", "cu_seqlens_k"), torch.tensor([0, 3]))
    tensors |= {"qkv": torch.randn(1, 3, 48), "lengths": torch.tensor([0])}
    tensors |= {"scores": torch.randn(9 if operator is table.PACKED_SOFTMAX else (2, 3, 3))}
    keys = 16 if operator.caches else 3
    tensors |= {"mask": torch.arange(keys) < 2, "bias": torch.randn(keys)}
    tensors |= {"sinks": torch.randn(2), "alibi_slopes": torch.rand(2)}
    tensors |= {"seqlens": torch.tensor([3]), "page_table": torch.tensor([[0]])}
    return {name: tensors[name] for name in operator.input_names(given)}


def tamper(path, change):
    model = onnx.load(path)
    for node in model.graph.node:
        if node.domain == "te_softmax":
            change(model, node)
    onnx.save(model, path)


def setting(name, value):
    def change(model, node):
        next(attribute for attribute in node.attribute if attribute.name == name).i = value

    return change


def failures(report):
    return {(row.case, row.path) for row in report.rows if not row.ok}
