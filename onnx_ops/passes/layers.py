"""Normalisations and activations, with the additions before them, as ONNX Runtime's fused nodes."""

import onnx_ir as ir

from onnx_ops.graph.patterns import (
    MICROSOFT,
    before_cast,
    consumer,
    inputs_of,
    producer,
    replace,
)
from onnx_ops.passes.parts import over_root_mean_square
from onnx_ops.passes.shapes import Shapes, same
from onnx_ops.runtime.sessions import runtime_version

_FLOAT32_SUMS_SINCE = (1, 30)  # older Skip...Normalization kernels overflow in float16
_RMS_NORM = "SimplifiedLayerNormalization"


def fuse_norms_and_gelus(graph: ir.Graph, shapes: Shapes) -> None:
    sums_are_safe = runtime_version() >= _FLOAT32_SUMS_SINCE
    for node in list(graph):
        _fuse_rms_norm(node, shapes)
    # Every match is found first, since a new value has no shape on record.
    norms = [node for node in graph if sums_are_safe and _follows_a_skip(node, shapes)]
    biased = {node for node in graph if _adds_a_bias(node, shapes)}
    for node in norms:
        _fuse_skip(node, biased)
    for node in list(graph):
        is_gelu = producer(node.outputs[0], "Gelu")
        if is_gelu and node.attributes.get_string("approximate") == "tanh":
            inputs = _without_bias(node.inputs[0], "Gelu", biased)
            replace(node, ir.Node(MICROSOFT, "FastGelu", inputs), node.outputs)


def _fuse_rms_norm(node: ir.Node, shapes: Shapes) -> None:
    """weight * cast(x * (1 / sqrt(mean(x^2) + epsilon))), where x is the input cast to float32."""
    result = node.outputs[0]
    weight, normalised = inputs_of(result, "Mul", 2)
    if not (found := over_root_mean_square(normalised, shapes)):
        return
    x, epsilon = before_cast(found[0]), found[1]
    if same(shapes.of(weight), shapes.of(result)[-1:]) and shapes.dtype(x) == shapes.dtype(result):
        fused = ir.node(_RMS_NORM, [x, weight], {"axis": -1, "epsilon": epsilon})
        replace(node, fused, [result])
        shapes.inherit(fused.outputs[0], result)


def _follows_a_skip(node: ir.Node, shapes: Shapes) -> bool:
    inputs = {("", "LayerNormalization"): 3, ("", _RMS_NORM): 2}.get((node.domain, node.op_type))
    if len(node.inputs) != inputs or len(node.outputs) > 1:
        return False
    add, shape = producer(node.inputs[0], "Add"), shapes.of(node.inputs[0])
    return (
        add is not None
        and len(shape) == 3
        and node.attributes.get_int("axis", -1) in (2, -1)
        and all(same(shapes.of(value), shape) for value in add.inputs)
        and all(same(shapes.of(value), shape[2:]) for value in node.inputs[1:])
    )


def _adds_a_bias(node: ir.Node, shapes: Shapes) -> bool:
    """torch's exporter puts a linear layer's bias first."""
    bias, x = inputs_of(node.outputs[0], "Add", 2)
    return same(shapes.of(bias), shapes.of(x)[-1:] or [None])


def _without_bias(
    value: ir.Value | None, reader: str, biased: set[ir.Node]
) -> list[ir.Value | None]:
    """`[x, bias]` if `value` is their sum and only `reader` needs it, and else `[value]`."""
    add = producer(value, "Add")
    if add is None or add not in biased or not consumer(add.outputs[0], reader):
        return [value]
    return list(reversed(add.inputs))


def _fuse_skip(norm: ir.Node, biased: set[ir.Node]) -> None:
    add = producer(norm.inputs[0], "Add")
    if add is None:
        return  # another normalisation of the same sum took it
    orders = [(_without_bias(x, "Add", biased), skip) for x, skip in (add.inputs, add.inputs[::-1])]
    (x, *bias), skip = max(orders, key=lambda order: len(order[0]))
    fused = ir.node(
        f"Skip{norm.op_type}",
        [x, skip, *norm.inputs[1:], *bias],
        {"epsilon": norm.attributes.get_float("epsilon", 1e-5)},
        domain=MICROSOFT,
        num_outputs=4,
    )
    replace(add, fused, [norm.outputs[0], None, None, add.outputs[0]])
