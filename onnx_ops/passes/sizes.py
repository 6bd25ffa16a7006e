"""Takes the shape arithmetic that exporters write out of a graph, where the shapes are known."""

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from onnx_ops.graph.patterns import inputs_of, perm_of, producer
from onnx_ops.passes.shapes import Shapes, Size, same


def _constant(before: ir.Node, name: str, numbers: np.ndarray) -> ir.Value:
    node = ir.node("Constant", [], {"value": ir.tensor(numbers.astype(np.int64))})
    node.outputs[0].name = name
    before.prepend(node)
    return node.outputs[0]


def _target(before: list[Size], after: list[Size]) -> list[int] | None:
    """A shape for Reshape, in which 0 copies an axis and -1 takes what is left."""
    target = [
        n if isinstance(n, int) else 0 if [n] == before[i : i + 1] else -1
        for i, n in enumerate(after)
    ]
    # -1 beside a copied axis has no answer when that axis is empty.
    is_clear = -1 not in target or sum(n <= 0 for n in target) == 1
    return target if after and 0 not in after and is_clear else None


def fold_sizes(model: ir.Model, shapes: Shapes) -> None:
    """Drops a Reshape that changes nothing, and makes constants of the sizes that can be."""
    for node in list(model.graph):
        result = node.outputs[0]
        if producer(result, "Reshape") and (data := node.inputs[0]) is not None:
            before, after = shapes.of(data), shapes.of(result)
            if after and same(before, after) and not result.is_graph_output():
                result.replace_all_uses_with(data)
            elif (target := _target(before, after)) is not None:
                shape = _constant(node, f"{result.name}.shape", np.array(target))
                node.replace_input_with(1, shape)
                node.attributes.pop("allowzero", None)
        elif (
            (numbers := shapes.numbers(result)) is not None
            and node.op_type != "Constant"
            and not result.is_graph_output()
        ):
            array = np.reshape(numbers, -1 if shapes.of(result) else ())
            result.replace_all_uses_with(_constant(node, f"{result.name}.fixed", array))
    RemoveUnusedNodesPass()(model)


def measure_inputs(model: ir.Model, shapes: Shapes) -> None:
    """Reads each size from an input that has it, so that no value is kept only to be measured.

    The positions come first, so that rotary angles follow from them alone.
    """
    places = {
        size: (value, axis)
        for value in sorted(model.graph.inputs, key=lambda value: value.name == "position_ids")
        for axis, size in enumerate(shapes.of(value))
        if isinstance(size, str)
    }
    for node in list(model.graph):
        sizes, index = inputs_of(result := node.outputs[0], "Gather", 2)
        if producer(sizes, "Shape") and not shapes.of(index):
            (size,) = shapes.contents(result) or [None]
            if isinstance(size, str) and size in places:
                value, axis = places[size]
                node.prepend(measure := ir.node("Shape", [value]))
                measure.outputs[0].name = f"{result.name}.sizes"
                node.replace_input_with(0, measure.outputs[0])
                node.replace_input_with(1, _constant(node, f"{result.name}.axis", np.array(axis)))
    RemoveUnusedNodesPass()(model)


def _cancel_transposes(model: ir.Model) -> None:
    for node in model.graph:
        (inner,) = inputs_of(result := node.outputs[0], "Transpose", 1)
        first, second = perm_of(inner), perm_of(result)
        cancel = first and [first[axis] for axis in second] == sorted(first)
        if cancel and not result.is_graph_output():
            result.replace_all_uses_with(inputs_of(inner, "Transpose", 1)[0])


def _cancel_squeezes(model: ir.Model, shapes: Shapes) -> None:
    for node in model.graph:
        inner, axes = inputs_of(result := node.outputs[0], "Squeeze", 2)
        before, added = inputs_of(inner, "Unsqueeze", 2)
        cancel = None not in (axes, added) and shapes.numbers(axes) == (shapes.numbers(added) or [])
        if cancel and not result.is_graph_output():
            result.replace_all_uses_with(before)


def tidy(model: ir.Model) -> None:
    """Also records every shape, without which ONNX Runtime fuses nothing after a node of ours."""
    _cancel_transposes(model)
    shapes = Shapes(model)
    _cancel_squeezes(model, shapes)
    fold_sizes(model, shapes)
    for node in model.graph:
        for value in node.outputs:
            if not value.is_graph_output() and shapes.of(value) and (dtype := shapes.dtype(value)):
                value.dtype, value.shape = dtype, ir.Shape(shapes.of(value))
