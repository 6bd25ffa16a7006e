"""Finds out how a value is cut from a projection, by running the nodes between on element numbers.

Families cut their heads and write their rotations in many ways. Numbering the projection's
elements, for a batch of six tokens, shows what any of those ways amounts to.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import numpy.typing as npt
import onnx_ir as ir

from onnx_ops.graph.patterns import inputs_of
from onnx_ops.passes.parts import Norm, Parts, Projection

Numbers = npt.NDArray[np.int64]
_TOKENS = 6
# What is known of each element. All count from 1, and 0 is none.
SOURCE = 0  # the projection's element, negative if negated
SCALE = 1  # the element of a norm's weight that has scaled it
PARTNER = 2  # the source of what it has been turned with, which the sine multiplies
ANGLE = 3  # the element of the cosines and sines that did so
_KEEP_ORDER = ("Reshape", "Squeeze", "Unsqueeze")


@dataclass(frozen=True)
class Route:
    start: ir.Value
    projection: Projection
    rows: tuple[int, int]  # the batch and its length
    facts: Numbers  # [4, *the value's shape]
    norm: Norm | None = None
    angles: tuple[ir.Value, ir.Value] | None = None  # the cosines and the sines

    def columns(self) -> Numbers | None:
        """The facts for one token, with sources as columns from 1, if every token has the same.

        The value must be `[batch, tokens, ...]`.
        """
        if self.facts.shape[1:3] != self.rows:
            return None
        rows = self.facts.reshape(4, _TOKENS, -1).copy()
        for fact in rows[SOURCE], rows[PARTNER]:
            fact -= np.sign(fact) * np.arange(len(fact))[:, None] * self.projection.columns
        return rows[:, 0] if (rows == rows[:, :1]).all() else None


class Routes:
    def __init__(self, parts: Parts) -> None:
        self._parts, self._shapes = parts, parts.shapes
        self.of: Callable[[ir.Value | None], Route | None] = functools.cache(self._try)

    def _try(self, value: ir.Value | None) -> Route | None:
        try:
            return self._follow(value)
        except (IndexError, ValueError):  # its nodes do not suit these rows, so it mixes tokens
            return None

    def _follow(self, value: ir.Value | None) -> Route | None:
        node = None if value is None else value.producer()
        if value is None or node is None or node.domain:
            return None
        if projection := self._parts.projection(value):
            rows = (1, _TOKENS) if self._shapes.of(value)[0] == 1 else (2, _TOKENS // 2)
            numbers = 1 + np.arange(_TOKENS * projection.columns).reshape(*rows, -1)
            facts = np.stack([numbers, *[0 * numbers] * 3])
            is_batch = len(self._shapes.of(value)) == 3
            return Route(value, projection, rows, facts) if is_batch else None
        if norm := self._parts.norm(value):
            return self._normed(norm)
        if node.op_type == "Add":
            return self._turned(value)
        if node.op_type == "Concat":
            return self._joined(node)
        if node.op_type in (*_KEEP_ORDER, "Cast", "Neg", "Transpose", "Slice", "Split", "Gather"):
            route = self.of(node.inputs[0])
            if route and (moved := self._moved(node, value, route)) is not None:
                return replace(route, facts=moved)
        return None

    def _sizes(self, value: ir.Value, route: Route) -> list[int] | None:
        """With -1 for one size that is not known."""
        rows = dict(zip(self._shapes.of(route.start), route.rows, strict=False))
        sizes = [n if isinstance(n, int) else rows.get(n, -1) for n in self._shapes.of(value)]
        return sizes if sizes and sizes.count(-1) <= 1 else None

    def _moved(self, node: ir.Node, value: ir.Value, route: Route) -> Numbers | None:
        facts, kind = route.facts, node.op_type
        if kind == "Cast":
            loses_nothing = ir.DataType.FLOAT, self._shapes.dtype(route.start)
            return facts if self._shapes.dtype(value) in loses_nothing else None
        if kind == "Neg":
            return np.stack([-facts[SOURCE], *facts[1:]])
        if kind == "Transpose":
            perm = node.attributes.get_ints("perm")
            return None if perm is None else facts.transpose(0, *(1 + axis for axis in perm))
        if kind in _KEEP_ORDER:
            sizes = self._sizes(value, route)
            return facts.reshape(4, *sizes) if sizes else None
        return self._part(node, value, facts)

    def _part(self, node: ir.Node, value: ir.Value, facts: Numbers) -> Numbers | None:
        """What a Slice, Split or Gather takes along one axis."""
        given = [self._shapes.numbers(v) if v else None for v in node.inputs[1:]]
        numbers = [each for each in given if each is not None]
        if len(numbers) < len(given) or not numbers:
            return None
        axis, index = node.attributes.get_int("axis", 0), numbers[0]
        if node.op_type == "Slice":
            if len(numbers) < 3 or len(index) != 1:
                return None
            start, end, axis, step = (each[0] for each in [*numbers, [1]][:4])
            wanted: int | list[int] | slice = slice(start, end, step)
        elif node.op_type == "Split":
            start = sum(index[: value.index()])
            wanted = slice(start, start + index[value.index() or 0])
        else:
            wanted = index if self._shapes.of(node.inputs[1]) else index[0]
        return facts[(slice(None),) * (1 + axis % (facts.ndim - 1)) + (wanted,)]

    def _joined(self, node: ir.Node) -> Route | None:
        found = [self.of(value) for value in node.inputs]
        routes = [route for route in found if route]
        if len(routes) < len(found) or len({(r.start, id(r.norm)) for r in routes}) > 1:
            return None
        angles, first = {route.angles for route in routes} - {None}, routes[0]
        axis = 1 + node.attributes.get_int("axis", 0) % (first.facts.ndim - 1)
        facts = np.concatenate([route.facts for route in routes], axis)
        joined = replace(first, facts=facts, angles=next(iter(angles), None))
        return None if len(angles) > 1 else joined

    def _normed(self, norm: Norm) -> Route | None:
        """Of neighbouring columns, which nothing has changed yet."""
        route = self.of(norm.x)
        if route is None or route.norm or route.angles or (np.diff(route.facts[SOURCE]) != 1).any():
            return None
        facts = route.facts.copy()
        facts[SCALE] = 1 + np.arange(facts.shape[-1])
        return replace(route, facts=facts, norm=norm)

    def _turned(self, value: ir.Value) -> Route | None:
        """`x * cos + partners * sin`"""
        (x, cos), (partners, sin) = (inputs_of(v, "Mul", 2) for v in inputs_of(value, "Add", 2))
        route, other = self.of(x), self.of(partners)
        if not route or not other or route.angles or other.angles:
            return None
        facts, sizes = route.facts.copy(), self._sizes(cos, route)
        is_alike = route.start is other.start and route.norm is other.norm
        if not is_alike or other.facts.shape != facts.shape or sizes != self._sizes(sin, route):
            return None
        if not sizes or np.prod(sizes[:-1]) != _TOKENS or sizes[-1] != facts.shape[-1]:
            return None
        tokens = np.arange(_TOKENS).reshape(*sizes[:-1], 1)
        if ((facts[SOURCE] - 1) // route.projection.columns != tokens).any():
            return None
        facts[PARTNER], facts[ANGLE] = other.facts[SOURCE], 1 + np.arange(sizes[-1])
        return replace(route, facts=facts, angles=(_as_computed(cos), _as_computed(sin)))


def _as_computed(angles: ir.Value) -> ir.Value:
    """Before a layer gave them an axis for the heads, or widened them."""
    while (node := angles.producer()) and (
        node.op_type == "Unsqueeze"
        or (node.op_type, node.attributes.get_int("to")) == ("Cast", ir.DataType.FLOAT)
    ):
        (angles,) = inputs_of(angles, node.op_type, 1)
    return angles
