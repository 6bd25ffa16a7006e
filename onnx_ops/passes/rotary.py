"""Rotary positions as ONNX Runtime's RotaryEmbedding, which looks its angles up in a table."""

import functools
from typing import Any

import numpy as np
import onnx_ir as ir
import onnxruntime as ort

from onnx_ops.graph.patterns import MICROSOFT, inputs_of, perm_of, producer, replace
from onnx_ops.ops.attention import TOKENS_FIRST
from onnx_ops.passes.shapes import Shapes, same


def fuse_rotations(model: ir.Model, shapes: Shapes, max_positions: int) -> None:
    """Replaces `x * cos + [-x2, x1] * sin`, where x is a projection split into heads."""
    positions = next((value for value in model.graph.inputs if value.name == "position_ids"), None)
    if positions is None:
        return
    table_of = functools.cache(functools.partial(_table, model, positions, max_positions))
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
        if None in tables:
            continue
        inputs = [reshape.inputs[0], positions, *tables]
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
    model: ir.Model, positions: ir.Value, count: int, value: ir.Value | None, dtype: Any
) -> ir.Value | None:
    """Half of `value` at each position, if nothing else changes it and both halves are equal."""
    if value is None:
        return None
    try:
        graph = ir.convenience.extract(model.graph, [positions], [value])
    except ValueError:
        return None
    graph.append(widen := ir.node("Cast", list(graph.outputs), {"to": ir.DataType.FLOAT}))
    graph.outputs[0] = widen.outputs[0]
    part = ir.to_proto(ir.Model(graph, ir_version=model.ir_version)).SerializeToString()
    options = ort.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 3, 1
    session = ort.InferenceSession(part, options, providers=["CPUExecutionProvider"])
    (rows,) = session.run(None, {positions.name: np.arange(count)[None]})
    first, second = np.split(rows.reshape(count, -1), 2, axis=1)
    if not np.allclose(first, second, rtol=0, atol=1e-6):
        return None
    table = ir.val(f"{value.name}.table", const_value=ir.tensor(first.astype(dtype.numpy())))
    model.graph.register_initializer(table)
    return table
