"""MatMul, scale, masks, Softmax, MatMul: attention as torch's exporters write it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx_ir as ir

from onnx_ops.fusion.rule import Refusal, Rule, require
from onnx_ops.graph.builder import FLOAT, FLOAT_TYPES, Graph, Value
from onnx_ops.graph.patterns import inputs_of, number, perm_of, producer
from onnx_ops.ops.table import ATTENTION
from onnx_ops.passes.shapes import same

_SWAP_LAST_TWO = (0, 1, 3, 2)
_SWALLOWS_ANY_SCORE = -1e30  # in float32, this plus a score is this


@dataclass
class _Step:
    """Adds `value` to the scores, or replaces with `fill` those where `value` is not `keeps`."""

    value: ir.Value
    fill: float | None = None
    keeps: bool = True


@dataclass
class _Plan:
    q: Any = None
    k: Any = None
    v: Any = None
    k_perm: tuple[int, ...] = _SWAP_LAST_TWO  # from `k` to [batch, heads, keys, size]
    scale: float = 1.0
    steps: list[_Step] = field(default_factory=list)


def _flattened_softmax(value: ir.Value | None) -> ir.Node | None:
    """The Flatten in Flatten, Softmax, Reshape back: a Softmax from before opset 13, converted."""
    weights, shape = inputs_of(value, "Reshape", 2)
    flatten = producer(inputs_of(weights, "Softmax", 1)[0], "Flatten")
    measure = producer(shape, "Shape")
    if not flatten or not measure or measure.inputs != flatten.inputs:
        return None
    return None if measure.attributes.get_int("start") or "end" in measure.attributes else flatten


class Decomposed(Rule):
    def subject(self, root: ir.Node) -> ir.Node | None:
        is_product = (root.domain, root.op_type) == ("", "MatMul")
        return producer(self._weights(root)[-1], "Softmax") if is_product else None

    def plan(self, root: ir.Node) -> _Plan:
        plan, chain = _Plan(v=root.inputs[1]), self._weights(root)
        softmax = chain[-1].producer()
        logits, axis = softmax.inputs[0], softmax.attributes.get_int("axis", -1)
        if len(chain) > 1 and (flatten := _flattened_softmax(chain[-2])):
            chain.append(logits)
            logits = flatten.inputs[0]
            axis = flatten.attributes.get_int("axis", 1) if axis in (1, -1) else 0
        require(axis in (3, -1), "it is not over the last axis")
        scores = self._unwind(logits, plan, chain)
        inside = {root, *(value.producer() for value in chain)}
        readers = {node for value in chain for node in value.consumers() if node.op_type != "Shape"}
        is_private = readers <= inside and not any(value.is_graph_output() for value in chain)
        require(is_private, "its scores or weights are also used elsewhere")
        plan.q, k_t = scores.inputs
        q, k, v = (self.shapes.of(value) for value in (plan.q, k_t, plan.v))
        require(q and k and v, "the shapes of q, k and v are not known")
        require(len(q) == len(k) == len(v) == 4, "q, k and v are not [batch, heads, tokens, size]")
        require(
            same(q[:1], k[:1]) and same(k[:2], v[:2]) and k[1] in (1, q[1]),
            "q, k and v may broadcast against each other",
        )
        self.require_supported((plan.q, k_t, plan.v), (q[3], v[3]))
        for step in plan.steps:
            require(self.shapes.has_rank(step.value), "a mask's rank is not known")
            mask = self.shapes.of(step.value)
            sizes = zip(reversed(mask), reversed([*q[:3], k[3]]), strict=False)
            widens = any(ours == 1 and isinstance(its, int) and its > 1 for its, ours in sizes)
            require(len(mask) <= 4 and not widens, "a mask is larger than the scores")
        plan.q, k_t = (self._unscaled(value, plan) for value in (plan.q, k_t))
        plan.k, plan.k_perm = self._untransposed(k_t)
        require(abs(plan.scale) < np.finfo(np.float32).max, "its scale is not finite")
        return plan

    def build(self, g: Graph, plan: _Plan) -> Sequence[Value]:
        mask = bias = None
        for step in reversed(plan.steps):
            if step.fill is None and bias is None:
                bias = step.value
            elif step.fill is None:
                bias = g.op("Add", g.cast(step.value, FLOAT), g.cast(bias, FLOAT))
            elif step.fill == -math.inf:
                kept = step.value if step.keeps else g.op("Not", step.value)
                mask = kept if mask is None else g.op("And", mask, kept)
            else:
                choices = [g.real(0.0) if bias is None else g.cast(bias, FLOAT), g.real(step.fill)]
                bias = g.op("Where", step.value, *(choices if step.keeps else choices[::-1]))
        k = plan.k if plan.k_perm == (0, 1, 2, 3) else g.op("Transpose", plan.k, perm=plan.k_perm)
        tensors = {"q": plan.q, "k": k, "v": plan.v, "mask": mask, "bias": bias}
        return ATTENTION.emit(g, tensors, {"scale": plan.scale}, fused=True)

    def _weights(self, root: ir.Node) -> list[Any]:
        """The values from the product's left operand back to what might be a Softmax's result."""
        chain = [root.inputs[0]]
        while True:
            condition, fill, weights = inputs_of(chain[-1], "Where", 3)
            (tested,) = inputs_of(condition, "IsNaN", 1)
            if tested is not None and tested is weights and self._number(fill) == 0:
                chain += [condition, weights]  # zeros for a row that sees no key
            elif _flattened_softmax(chain[-1]):
                return [*chain, *inputs_of(chain[-1], "Reshape", 1)]
            elif (earlier := self._before_cast(chain[-1])) is not None:
                chain.append(earlier)
            else:
                return chain

    def _before_cast(self, value: ir.Value | None) -> ir.Value | None:
        """Steps back over a node that at most rounds."""
        if node := producer(value, "Identity"):
            return node.inputs[0]
        node = producer(value, "Cast")
        return node.inputs[0] if node and node.attributes.get_int("to") in FLOAT_TYPES else None

    def _is_scores(self, value: ir.Value | None, depth: int = 8) -> bool:
        node = value.producer() if value is not None and depth else None
        if node is None or node.domain or node.op_type == "MatMul":
            return producer(value, "MatMul") is not None
        passes = node.op_type in ("Add", "Mul", "Div", "Where", "Cast", "Identity")
        return passes and any(self._is_scores(x, depth - 1) for x in node.inputs)

    def _unwind(self, value: Any, plan: _Plan, chain: list[Any]) -> ir.Node:
        """Follows the Softmax's input back to the product of q and k."""
        while True:
            chain.append(value)
            if product := producer(value, "MatMul"):
                return product
            require(
                self._is_scores(value), "its input is not a product that is only scaled and masked"
            )
            node, scale = value.producer(), plan.scale
            if (earlier := self._before_cast(value) or self._unscaled(value, plan)) is not value:
                value = earlier
                continue
            require(
                node.op_type in ("Add", "Where"),
                f"its scores pass through a {node.op_type} that is no fixed scale",
            )
            require(scale == 1, "its mask is scaled with the scores")
            first, second = node.inputs[-2:]
            keeps = self._is_scores(first)
            value, other = (first, second) if keeps else (second, first)
            if node.op_type == "Add":
                plan.steps.append(_Step(other))
                continue
            fill = self._number(other)
            if fill is None or not fill <= _SWALLOWS_ANY_SCORE:
                raise Refusal(
                    f"it fills hidden scores with {'a tensor' if fill is None else fill}, "
                    "which can leave them some weight"
                )
            plan.steps.append(_Step(node.inputs[0], fill, keeps))
            fills = {step.fill == -math.inf for step in plan.steps if step.fill is not None}
            require(len(fills) == 1, "it fills hidden scores in two ways")

    def _number(self, value: ir.Value | None) -> float | None:
        """The value of a constant with one element, and at most four axes."""
        if value is None or value.is_graph_input():
            return None
        if node := producer(value, "Cast"):
            given, to = self._number(node.inputs[0]), ir.DataType(node.attributes.get_int("to", 0))
            with np.errstate(all="ignore"):
                return None if given is None else float(np.array(given).astype(to.numpy()))
        if node := producer(value, "Sqrt"):
            given = self._number(node.inputs[0])
            return math.sqrt(given) if given is not None and given >= 0 else None
        if node := producer(value, "Identity"):
            return self._number(node.inputs[0])
        return number(value) if len(self.shapes.of(value)) <= 4 else None

    def _unscaled(self, value: Any, plan: _Plan) -> Any:
        """Moves a constant factor into the plan's scale."""
        a, b = inputs_of(value, "Mul", 2)
        for x, operand in ((a, b), (b, a), inputs_of(value, "Div", 2)):
            factor = self._number(operand)
            if factor and math.isfinite(factor) and same(self.shapes.of(x), self.shapes.of(value)):
                plan.scale *= factor if producer(value, "Mul") else 1 / factor
                return x
        return value

    def _untransposed(self, k_t: ir.Value) -> tuple[Any, tuple[int, ...]]:
        if perm := perm_of(k_t):
            return inputs_of(k_t, "Transpose", 1)[0], tuple(perm[axis] for axis in _SWAP_LAST_TWO)
        # The dynamo exporter swaps the last two axes with the first two merged.
        (swapped,) = inputs_of(k_t, "Reshape", 1)
        (merged,) = inputs_of(swapped, "Transpose", 1)
        (keys,) = inputs_of(merged, "Reshape", 1)
        if keys is not None and perm_of(swapped) == (0, 2, 1):
            k, flat, wanted = (self.shapes.of(x) for x in (keys, merged, k_t))
            if same(k, [wanted[axis] for axis in _SWAP_LAST_TWO]) and same(flat[1:], k[2:]):
                return keys, (0, 1, 2, 3)
        return k_t, _SWAP_LAST_TWO
