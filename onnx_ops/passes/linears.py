"""Makes a model's layers of our linear, norm and rotary nodes: about five launches each.

It goes from the last node to the first, and gives each the largest pattern that ends there.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import numpy.typing as npt
import onnx_ir as ir

from onnx_ops.graph.builder import Attribute, IrGraph, Value
from onnx_ops.graph.patterns import (
    add_constant,
    consumer,
    inputs_of,
    insert_named,
    number,
    perm_of,
    producer,
    take_over,
)
from onnx_ops.ops.attention import HEADS_FIRST, TOKENS_FIRST
from onnx_ops.ops.linear import (
    GATED_LINEAR,
    HEAD,
    JOINT_GATED_LINEAR,
    LINEAR,
    STACKED_LINEAR,
    Activation,
)
from onnx_ops.ops.norm import NORM
from onnx_ops.ops.packed_attention import PACKED_ATTENTION, STACKED_PACKED_ATTENTION
from onnx_ops.ops.quantised_linear import with_bits
from onnx_ops.ops.rotate import ROTATE
from onnx_ops.ops.schema import Operator
from onnx_ops.ops.table import CACHED_ATTENTION, DOMAIN, STACKED_CACHED_ATTENTION, VARIANTS
from onnx_ops.passes.angles import Angles
from onnx_ops.passes.heads import Turn, find_heads
from onnx_ops.passes.parts import (
    Norm,
    Parts,
    Projection,
    activation_of,
    both_orders,
    can_join,
    is_private,
)
from onnx_ops.passes.routes import Routes
from onnx_ops.passes.shapes import Shapes, same


def fuse_linears(model: ir.Model, shapes: Shapes, max_positions: int) -> None:
    fusion = _Fusion(model, shapes, max_positions)
    for node in reversed(list(model.graph)):
        if node.graph is not None:
            fusion.visit(node)
    for node in model.graph:
        if node.domain == DOMAIN and node.op_type.endswith(STACKED_CACHED_ATTENTION.base_name):
            overlaps = all(map(_is_there_from_the_start, node.inputs[1:]))
            node.attributes["overlaps"] = ir.AttrInt64("overlaps", int(overlaps))


def _remove_if_unused(node: ir.Node | None) -> None:
    """And so on, for those that it read."""
    pending = [node]
    while pending:
        node = pending.pop()
        if node and node.graph and not any(v.uses() or v.is_graph_output() for v in node.outputs):
            pending += [value.producer() for value in node.inputs if value is not None]
            node.graph.remove(node, safe=True)


def _is_there_from_the_start(value: ir.Value | None) -> bool:
    """Whether no launch writes it."""
    while node := producer(value, "Unsqueeze") or producer(value, "Reshape"):
        value = node.inputs[0]
    return value is None or value.producer() is None or bool(producer(value, "Constant"))


class _Fusion:
    def __init__(self, model: ir.Model, shapes: Shapes, max_positions: int) -> None:
        self._graph, self._shapes, self._parts = model.graph, shapes, Parts(shapes)
        self._routes, self._angles = Routes(self._parts), Angles(model, max_positions)
        self._tables: dict[int, ir.Value] = {}  # by the id of their angles
        self._new: list[ir.Node] = []
        self._g, self._constants = IrGraph(self._new, model.opset_imports[""]), 0

    def visit(self, node: ir.Node) -> None:
        old: Sequence[ir.Value] = node.outputs[:1]
        if node.domain == DOMAIN and node.op_type in VARIANTS:
            old, new = self._attention(node)
        else:
            rules = self._head, self._added, self._gated, self._single, self._norm
            new = next(([found] for rule in rules if (found := rule(old[0]))), [])
        if not new:
            return
        insert_named(node, self._new, "fused")
        self._new.clear()
        for before, after in zip(old, new, strict=True):
            take_over(before, after)
            self._shapes.inherit(after, before)
        _remove_if_unused(old[0].producer())

    # Each rule gives the value that stands for this one, or None before it has made any node.

    def _head(self, value: ir.Value) -> Value:
        """The product of each row's last token, with any cast to float32 after it."""
        dtype, (narrow,) = self._shapes.dtype(value), inputs_of(value, "Cast", 1)
        is_widened = narrow and is_private(narrow) and dtype == ir.DataType.FLOAT
        found = self._parts.head(narrow if is_widened else value)
        pick = found and producer(found.x, "Gather")
        if not found or not pick or not dtype:
            return None
        hidden, index = inputs_of(found.x, "Gather", 2)
        axis, rank = pick.attributes.get_int("axis"), len(self._shapes.of(hidden))
        norm = self._parts.norm(hidden) if is_private(found.x) and is_private(hidden) else None
        if norm and (number(index), axis, rank) == (-1, 1, 3):
            # Picking the token first leaves the final norm next to the head.
            norm = replace(norm, x=self._g.op("Gather", norm.x, index, axis=1))
        else:
            norm = None
        logits = self._linear(HEAD if found.weight.is_turned else LINEAR, [found], norm=norm)
        own = ir.DataType.FLOAT if found.weight.is_turned else self._shapes.dtype(found.x)
        return logits if dtype == own else self._g.op("Cast", logits, to=int(dtype))

    def _added(self, value: ir.Value) -> Value:
        for term, residual in both_orders(value, "Add"):
            is_alike = same(self._shapes.of(term), self._shapes.of(residual))
            if term is residual or not is_alike or not is_private(term):
                continue
            if found := self._single(term, residual) or self._norm(term, residual):
                return found
        return None

    def _gated(self, value: ir.Value) -> Value:
        for first, second in both_orders(value, "Mul"):
            if (activated := activation_of(first)) and is_private(first) and is_private(second):
                attributes = {"activation": int(activated[0])}
                gate, up = self._parts.projection(activated[1]), self._parts.projection(second)
                if gate and up and gate.columns == up.columns and can_join([gate, up]):
                    return self._linear(GATED_LINEAR, [gate, up], attributes)
                if whole := self._halved(activated[1], second):
                    return self._linear(JOINT_GATED_LINEAR, [whole], attributes)
        return None

    def _halved(self, *values: ir.Value) -> Projection | None:
        """The projection whose first and second half these are."""
        first, second = map(self._routes.of, values)
        if not first or not second or first.start is not second.start or first.facts.ndim != 4:
            return None
        facts, whole = np.concatenate([first.facts, second.facts], -1), self._routes.of(first.start)
        is_whole = whole and np.array_equal(facts, whole.facts)
        fits = first.facts.shape[-1] % first.projection.weight.piece == 0
        return first.projection if is_whole and fits else None

    def _single(self, value: ir.Value, residual: ir.Value | None = None) -> Value:
        kind, x = activation_of(value) or (Activation.IDENTITY, value)
        found = self._parts.projection(x)
        return found and self._linear(LINEAR, [found], {"activation": int(kind)}, residual)

    def _norm(self, value: ir.Value, residual: ir.Value | None = None) -> Value:
        found = self._parts.norm(value)
        return found and self._emit(NORM, {"residual": residual}, {}, found)

    def _attention(self, node: ir.Node) -> tuple[list[ir.Value], list[Value]]:
        """One product for q, k and v, then their norms and rotation, then attention on them all."""
        operator, given = VARIANTS[node.op_type]
        is_packed, perm = (
            operator is PACKED_ATTENTION,
            node.attributes.get_ints("perm", HEADS_FIRST),
        )
        is_heads_first = not is_packed and tuple(perm) == HEADS_FIRST
        routes = [route for value in node.inputs[:3] if (route := self._routes.of(value))]
        if not (is_packed or operator is CACHED_ATTENTION) or len(routes) < 3:
            return [], []
        if is_packed:
            routes = [replace(route, facts=route.facts[:, None]) for route in routes]
        elif is_heads_first:
            routes = [replace(route, facts=route.facts.swapaxes(2, 3)) for route in routes]
        merged = self._merged(node, is_heads_first, routes[0].start)
        if merged is None or (is_packed and len({route.facts.shape[-1] for route in routes}) > 1):
            return [], []
        if not (heads := find_heads(routes, self._angles)):
            return [], []

        qkv = self._linear(STACKED_LINEAR if heads.projections[1:] else LINEAR, heads.projections)
        stacked = STACKED_PACKED_ATTENTION if is_packed else STACKED_CACHED_ATTENTION
        attributes = {name: attribute.value for name, attribute in node.attributes.items()}
        attributes |= {"q_heads": routes[0].facts.shape[-2], "k_heads": routes[1].facts.shape[-2]}
        new = self._g.node(
            stacked.name(given),
            [self._rotate(qkv, heads.turn) if heads.turn else qkv, *node.inputs[3:]],
            {name: value for name, value in attributes.items() if name in stacked.neutral},
            domain=DOMAIN,
            outputs=len(stacked.outputs),
        )
        return [merged, *node.outputs[1:]], list(new)

    def _merged(self, node: ir.Node, is_heads_first: bool, like: ir.Value) -> ir.Value | None:
        """Attention's result as `[batch, tokens, width]`, if nothing reads it in another shape."""
        out = node.outputs[0]
        if is_heads_first:
            turn = consumer(out, "Transpose")
            if turn is None or perm_of(out := turn.outputs[0]) != TOKENS_FIRST:
                return None
        while merge := consumer(out, "Reshape"):
            if same(self._shapes.of(out := merge.outputs[0])[:-1], self._shapes.of(like)[:2]):
                return out
        return None

    def _rotate(self, x: Value, turn: Turn) -> Value:
        rows, positions = turn.angles
        if id(rows) not in self._tables:
            self._tables[id(rows)] = self._constant(rows)
        inputs = {
            "x": x,
            "angles": self._tables[id(rows)],
            "positions": positions,
            "sources": self._constant(turn.sources, ir.DataType.INT32),
            "norms": None if turn.norms is None else self._constant(turn.norms),
        }
        overlaps = int(_is_there_from_the_start(positions))
        return self._emit(ROTATE, inputs, {**turn.attributes, "overlaps": overlaps})

    def _linear(
        self,
        operator: Operator,
        projections: Sequence[Projection],
        attributes: Mapping[str, Attribute] | None = None,
        residual: ir.Value | None = None,
        norm: Norm | None = None,
    ) -> Value:
        x, first = projections[0].x, projections[0].weight
        inputs: dict[str, Value] = {"x": x, "residual": residual}
        for name, projection in zip(operator.inputs[1:], projections, strict=True):
            inputs |= projection.weight.inputs(name)
        if any(p.bias is not None for p in projections):
            biases = [np.zeros(p.columns) if p.bias is None else p.bias for p in projections]
            dtype = None if operator is HEAD else (first.scales or first.values).dtype
            inputs["bias"] = self._constant(np.concatenate(biases), dtype)
        if norm is None and is_private(x, len(projections)) and x is not residual:
            norm = self._parts.norm(x)
        return self._emit(with_bits(operator, first.bits), inputs, attributes or {}, norm)

    def _emit(
        self,
        operator: Operator,
        inputs: Mapping[str, Value],
        attributes: Mapping[str, Attribute],
        norm: Norm | None = None,
    ) -> Value:
        if norm:
            inputs = {**inputs, "x": norm.x, "norm": self._constant(norm.weights)}
            attributes = {**attributes, "epsilon": norm.epsilon, "centred": int(norm.centred)}
        return operator.emit(self._g, inputs, {"overlaps": 1, **attributes}, fused=True)[0]

    def _constant(self, array: npt.ArrayLike, dtype: ir.DataType | None = None) -> ir.Value:
        self._constants += 1
        return add_constant(self._graph, f"fused.constant.{self._constants}", array, dtype)
