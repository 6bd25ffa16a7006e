"""Which keys a query sees by position, as boolean tensors that are true where it may attend."""

import functools

import numpy as np

from onnx_ops.graph.builder import Attribute, Attributes, Graph, Ref, Value
from onnx_ops.ops.schema import Option

UNBOUNDED = -1
FARTHEST = 2**40  # a window side that no tensor reaches
LEFT, RIGHT = Option("window_left", UNBOUNDED), Option("window_right", UNBOUNDED)
BAND = (LEFT, RIGHT, Option("top_left", False))


def all_of(g: Graph, *conditions: Value | None) -> Value | None:
    given = [condition for condition in conditions if condition is not None]
    return functools.reduce(lambda a, b: g.op("And", a, b), given) if given else None


def reach(g: Graph, side: Attribute) -> Value:
    value = g.integer(side)
    if isinstance(side, Ref):
        farthest = g.constant(FARTHEST)
        unbounded = g.op("Less", value, g.constant(0))
        return g.op("Where", unbounded, farthest, g.op("Min", value, farthest))
    return value


def diagonal_of(g: Graph, queries: Value, keys: Value, top_left: Attribute) -> Value:
    """The first query's position."""
    diagonal = g.op("Sub", keys, queries)
    if top_left == 0:
        return diagonal
    return g.op("Mul", diagonal, g.op("Sub", g.constant(1), g.integer(top_left)))


def band(g: Graph, scores: Value, attributes: Attributes) -> Value | None:
    """`[queries, keys]`, cut from ones by Trilu along computed diagonals. None for no band."""
    left, right, top_left = (attributes[key] for key in ("window_left", "window_right", "top_left"))
    if left == UNBOUNDED and right == UNBOUNDED:
        return None
    # With a leading 1, scores of a single axis are one query.
    shape = g.op("Concat", g.constant([1]), g.op("Shape", scores), axis=0)
    queries, keys = (g.op("Gather", shape, g.constant(axis)) for axis in (-2, -1))
    diagonal = diagonal_of(g, queries, keys, top_left)

    visible = g.op("ConstantOfShape", g.shape(queries, keys), value=np.array([True]))
    if right != UNBOUNDED:
        visible = g.op("Trilu", visible, g.op("Add", diagonal, reach(g, right)), upper=0)
    if left != UNBOUNDED:
        visible = g.op("Trilu", visible, g.op("Sub", diagonal, reach(g, left)), upper=1)
    return visible


def band_around(
    g: Graph, positions: Value, keys: Value, left: Attribute, right: Attribute
) -> Value | None:
    """Which of the numbered `keys` the queries at `positions` see. None for no band."""
    limits = [
        g.op(
            "Not", g.op(beyond, keys, g.op(move, positions, reach(g, side)) if side else positions)
        )
        for side, move, beyond in ((right, "Add", "Greater"), (left, "Sub", "Less"))
        if side != UNBOUNDED
    ]
    return all_of(g, *limits)


def triangle_slice(g: Graph, triangle: Value, scores: Value) -> Value:
    """`triangle[keys - queries : keys, :keys]` for these scores.

    Slice clamps a range that does not fit, which could broadcast into a wrong mask. The Reshape
    makes that an error.
    """
    queries, keys = g.length(scores, -2), g.length(scores, -1)
    starts = g.shape(g.op("Sub", keys, queries), g.constant(0))
    return g.reshape(g.op("Slice", triangle, starts, g.shape(keys, keys)), queries, keys)
