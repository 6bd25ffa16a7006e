"""Keeps ONNX Runtime from fusing a bfloat16 norm into a node that it has no kernel for."""

import onnx_ir as ir

from onnx_ops.graph.patterns import consumer, inputs_of, number, replace


def square_by_multiplying(model: ir.Model) -> None:
    """In an RMS norm of bfloat16 rows that applies its weight in float32, as Gemma's does."""
    for node in list(model.graph):
        x, power = inputs_of(node.outputs[0], "Pow", 2)
        (narrow,) = inputs_of(x, "Cast", 1)
        if narrow is None or narrow.dtype != ir.DataType.BFLOAT16 or number(power) != 2:
            continue
        if any(consumer(reader.outputs[0], "Mul") for reader in x.consumers()):
            replace(node, ir.node("Mul", [x, x]), node.outputs)
            model.graph.remove(node, safe=True)
