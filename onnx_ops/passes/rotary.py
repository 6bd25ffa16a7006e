"""Rotary positions as ONNX Runtime's RotaryEmbedding, which looks its angles up in a table."""

import functools
from typing import Any

import onnx_ir as ir

from onnx_ops.graph.patterns import MICROSOFT, add_constant, inputs_of, perm_of, producer, replace
from onnx_ops.ops.attention import TOKENS_FIRST
from onnx_ops.passes.angles import Angles
from onnx_ops.passes.shapes import Shapes, same


def fuse_rotations(model: ir.Model, shapes: Shapes, max_positions: int) -> None:
    """Replaces `x * cos + [-x2, x1] * sin`, where x is a projection split into heads."""
    angles = Angles(model, max_positions)
    table_of = functools.cache(functools.partial(_table, model, angles))
    for node in list(model.graph):
        straight, crossed = inputs_of(node.outputs[0], "Add", 2)
        (x, cos), (turned, sin) = inputs_of(straight, "Mul", 2), inputs_of(crossed, "Mul", 2)
        transpose = producer(x, "Transpose")
        reshape = transpose and producer(transpose.inputs[0], "Reshape")
        if not transpose or not reshape or not _swaps_halves(turned, x, shapes):
            continue
        batch, heads, tokens, size = shapes.of(x)
        if not (
            perm_of(x) == TOKENS_FIRST
            and same(shapes.of(reshape.inputs[0])[:-1], [batch, tokens])
            and isinstance(heads, int)
            and all(shapes.of(value)[1::2] == [1, size] for value in (cos, sin))
        ):
            continue
        # Each layer adds the axis of the heads for itself.
        tables = [table_of(*inputs_of(v, "Unsqueeze", 1), shapes.dtype(x)) for v in (cos, sin)]
        if not tables[0] or not tables[1] or not tables[0][0].is_graph_input():
            continue
        inputs = [reshape.inputs[0], *tables[0], tables[1][1]]
        attributes = {"num_heads": heads, "rotary_embedding_dim": size}
        rotated = ir.node("RotaryEmbedding", inputs, attributes, domain=MICROSOFT)
        split = ir.node("Reshape", [rotated.outputs[0], reshape.inputs[1]], reshape.attributes)
        node.prepend([rotated, split])
        replace(node, ir.node("Transpose", split.outputs, transpose.attributes), node.outputs)


def _swaps_halves(turned: ir.Value | None, x: ir.Value, shapes: Shapes) -> bool:
    concat, shape = producer(turned, "Concat"), shapes.of(x)
    if concat is None or len(concat.inputs) != 2 or not same(shapes.of(turned), shape):
        return False
    if len(shape) != 4 or not isinstance(size := shape[3], int) or size % 2:
        return False

    def is_half(value: ir.Value | None, first: int) -> bool:
        whole, start, _, axis, step = inputs_of(value, "Slice", 5)
        return (
            whole is x
            and same(shapes.of(value), [*shape[:3], size // 2])
            and [shapes.numbers(n) for n in (start, axis, step)] == [[first], [3], [1]]
        )

    (negated,) = inputs_of(concat.inputs[0], "Neg", 1)
    return is_half(negated, size // 2) and is_half(concat.inputs[1], 0)


def _table(
    model: ir.Model, angles: Angles, value: ir.Value | None, dtype: Any
) -> tuple[ir.Value, ir.Value] | None:
    """The positions, and the table that they index."""
    if value is None or (table := angles.table((value,), False)) is None:
        return None
    return table.positions, add_constant(model.graph, f"{value.name}.table", table.rows, dtype)
