"""Tunes an exported language model for ONNX Runtime's CUDA provider as it is loaded.

The operators used here have no standard form, so they never reach a file.
"""

import onnx_ir as ir
import onnxruntime as ort
from onnx_ir.passes.common import RemoveUnusedNodesPass

from onnx_ops.operators import DOMAIN, VERSION
from onnx_ops.rewrites.patterns import consumer, producer, replace
from onnx_ops.rewrites.shapes import Shapes, same

DRAWS, NEXT_TOKEN = "draws", "next_token"
_MICROSOFT = "com.microsoft"
_FLOAT32_SUMS_SINCE = (1, 30)  # older SkipLayerNormalization kernels overflow in float16


def tune(model: ir.Model) -> None:
    shapes = Shapes(model)
    sums_are_safe = tuple(map(int, ort.__version__.split(".")[:2])) >= _FLOAT32_SUMS_SINCE
    # Every match is found first, since a new value has no shape on record.
    norms = [node for node in model.graph if sums_are_safe and _follows_a_skip(node, shapes)]
    biased = {node for node in model.graph if _adds_a_bias(node, shapes)}
    for node in norms:
        _fuse_norm(node, biased)
    for node in list(model.graph):
        if (
            producer(node.outputs[0], "Gelu")
            and node.attributes.get_string("approximate") == "tanh"
        ):
            inputs = _without_bias(node.inputs[0], "Gelu", biased)
            replace(node, ir.Node(_MICROSOFT, "FastGelu", inputs), node.outputs)
    _pick_next_token(model.graph)
    RemoveUnusedNodesPass()(model)
    model.opset_imports.update({_MICROSOFT: 1, DOMAIN: VERSION})


def _follows_a_skip(node: ir.Node, shapes: Shapes) -> bool:
    if not producer(node.outputs[0], "LayerNormalization") or len(node.outputs) > 1:
        return False
    add, shape = producer(node.inputs[0], "Add"), shapes.of(node.inputs[0])
    return (
        add is not None
        and len(shape) == len(node.inputs) == 3
        and node.attributes.get_int("axis", -1) in (2, -1)
        and all(same(shapes.of(value), shape) for value in add.inputs)
        and all(same(shapes.of(value), shape[2:]) for value in node.inputs[1:])
    )


def _adds_a_bias(node: ir.Node, shapes: Shapes) -> bool:
    """torch's exporter puts a linear layer's bias first."""
    return bool(producer(node.outputs[0], "Add")) and same(
        shapes.of(node.inputs[0]), shapes.of(node.inputs[1])[-1:] or [None]
    )


def _without_bias(
    value: ir.Value | None, reader: str, biased: set[ir.Node]
) -> list[ir.Value | None]:
    """`[x, bias]` if `value` is their sum and only `reader` needs it, and else `[value]`."""
    add = producer(value, "Add")
    if add is None or add not in biased or not consumer(add.outputs[0], reader):
        return [value]
    return list(reversed(add.inputs))


def _fuse_norm(norm: ir.Node, biased: set[ir.Node]) -> None:
    add = producer(norm.inputs[0], "Add")
    if add is None:
        return  # another normalisation of the same sum took it
    orders = [(_without_bias(x, "Add", biased), skip) for x, skip in (add.inputs, add.inputs[::-1])]
    (x, *bias), skip = max(orders, key=lambda order: len(order[0]))
    fused = ir.node(
        "SkipLayerNormalization",
        [x, skip, *norm.inputs[1:], *bias],
        {"epsilon": norm.attributes.get_float("epsilon", 1e-5)},
        domain=_MICROSOFT,
        num_outputs=4,
    )
    replace(add, fused, [norm.outputs[0], None, None, add.outputs[0]])


def _pick_next_token(graph: ir.Graph) -> None:
    def tensor(name: str, dtype: ir.DataType, *shape: int) -> ir.Value:
        return ir.Value(name=name, type=ir.TensorType(dtype), shape=ir.Shape(["batch", *shape]))

    draws, token = tensor(DRAWS, ir.DataType.DOUBLE, 4), tensor(NEXT_TOKEN, ir.DataType.INT64)
    graph.inputs.append(draws)
    graph.append(ir.Node(DOMAIN, "NextToken", [graph.outputs[0], draws], outputs=[token]))
    graph.outputs.append(token)
