"""ONNX models that the tests write or change by hand."""

import onnx
from onnx import helper

from onnx_ops.ops import table
from te_softmax._runtime.abi import ONNX_TYPES


def handmade(op_type, inputs, **changes):
    """A model of one fused node that declares no shapes, as a foreign file might."""
    operator = table.VARIANTS[op_type][0]
    attributes = {k: v for k, v in {**operator.neutral, **changes}.items() if v is not None}
    ins = [
        helper.make_tensor_value_info(f"x{i}", ONNX_TYPES[t.dtype], None)
        for i, t in enumerate(inputs)
    ]
    outs = [
        helper.make_tensor_value_info(name, ONNX_TYPES[inputs[0].dtype], None)
        for name in operator.outputs
    ]
    node = helper.make_node(
        op_type, [i.name for i in ins], operator.outputs, domain="te_softmax", **attributes
    )
    opsets = [helper.make_opsetid("", 18), helper.make_opsetid("te_softmax", 1)]
    return helper.make_model(
        helper.make_graph([node], "g", ins, outs), ir_version=10, opset_imports=opsets
    ).SerializeToString()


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
