"""Recognises the parts of a transformer's layer, from the value that each one gives.

Only a part that our kernels take is found: its weights are constants, and its widths fit.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnx_ops.graph.builder import FLOAT_TYPES
from onnx_ops.graph.patterns import before_cast, inputs_of, number, producer
from onnx_ops.ops.linear import Activation
from onnx_ops.ops.norm import MOST_WIDTH, PIECE
from onnx_ops.passes.angles import Floats
from onnx_ops.passes.shapes import Shapes, same
from onnx_ops.passes.weights import Weight, find_weight

_GELUS = {"none": Activation.GELU, "tanh": Activation.GELU_TANH}


@dataclass(frozen=True)
class Norm:
    x: ir.Value
    weights: Floats  # a row for the scale, and any for the shift
    epsilon: float
    centred: bool


@dataclass(frozen=True)
class Projection:
    x: ir.Value
    weight: Weight
    bias: Floats | None

    @property
    def columns(self) -> int:
        return self.weight.columns


def is_private(value: ir.Value, readers: int = 1) -> bool:
    """Whether nothing needs it but so many nodes, which are being replaced."""
    return not value.is_graph_output() and len(value.consumers()) == readers


def can_join(projections: Sequence[Projection]) -> bool:
    """Whether one node can compute them all."""
    return len({(projection.x, projection.weight.bits) for projection in projections}) == 1


def both_orders(value: ir.Value | None, op_type: str) -> list[tuple[ir.Value, ir.Value]]:
    a, b, more = inputs_of(value, op_type, 3)
    return [] if a is None or b is None or more is not None else [(a, b), (b, a)]


def activation_of(value: ir.Value) -> tuple[Activation, ir.Value] | None:
    """The kind, and what it is applied to, which nothing else may read."""
    for x, factor in both_orders(value, "Mul"):
        if inputs_of(factor, "Sigmoid", 1) == [x] and is_private(factor) and is_private(x, 2):
            return Activation.SILU, x
    if node := producer(value, "Gelu"):
        kind = _GELUS[node.attributes.get_string("approximate", "none")]
    elif node := producer(value, "Relu"):
        kind = Activation.RELU
    else:
        return None
    (x,) = inputs_of(value, node.op_type, 1)
    return (kind, x) if is_private(x) else None


def _squared(value: ir.Value | None) -> ir.Value | None:
    (base, power), (a, b) = inputs_of(value, "Pow", 2), inputs_of(value, "Mul", 2)
    return base if number(power) == 2 else a if a is b else None


def _averaged(mean: ir.Value | None, shapes: Shapes) -> ir.Value | None:
    """The rows that these are the means of."""
    rows, axis = inputs_of(mean, "ReduceMean", 2)
    keeps_rows = same(shapes.of(mean), [*shapes.of(rows)[:-1], 1])
    return rows if number(axis) == -1 and keeps_rows else None


def over_root_mean_square(value: ir.Value | None, shapes: Shapes) -> tuple[ir.Value, float] | None:
    """The x and epsilon of `x * (1 / sqrt(mean(x^2) + epsilon))`, perhaps with a cast after it."""
    x, factor = inputs_of(before_cast(value), "Mul", 2)
    one, root = inputs_of(factor, "Div", 2)
    mean, small = inputs_of(inputs_of(root, "Sqrt", 1)[0], "Add", 2)
    if x is None or _squared(_averaged(mean, shapes)) is not x or number(one) != 1:
        return None
    epsilon = number(small)
    return (x, epsilon) if x and epsilon is not None and epsilon >= 0 else None


class Parts:
    def __init__(self, shapes: Shapes) -> None:
        self.shapes = shapes

    def width(self, value: ir.Value | None) -> int | None:
        """Of rows that our kernels take."""
        (size,) = self.shapes.of(value)[-1:] or [None]
        fits = isinstance(size, int) and size > 0 and size % PIECE == 0
        return int(size or 0) if fits and self.shapes.dtype(value) in FLOAT_TYPES else None

    def vector(self, value: ir.Value | None, size: int) -> Floats | None:
        """A constant of this size, perhaps widened by a cast."""
        if self.shapes.dtype(value) == ir.DataType.FLOAT:
            value = before_cast(value)
        if value is None or self.shapes.of(value) != [size] or value.is_graph_input():
            return None
        tensor = ir.convenience.get_const_tensor(value)
        return None if tensor is None else tensor.numpy().astype(np.float32)

    def projection(self, value: ir.Value) -> Projection | None:
        """`x @ weight + bias`"""
        found = self._product(value) if self.width(value) else None
        return found if found and not found.weight.is_turned else None

    def head(self, value: ir.Value) -> Projection | None:
        """Likewise for a matrix of rows. With a turned weight it has any number of columns."""
        node, (x, matrix, added) = producer(value, "Gemm"), inputs_of(value, "Gemm", 3)
        if node is None:
            found = self._product(value)
            is_taken = found and (found.weight.is_turned or self.width(value))
            return found if is_taken and len(self.shapes.of(value)) == 2 else None
        usual = {"transB": 1, "transA": 0, "alpha": 1, "beta": 1}
        is_usual = "transB" in node.attributes and all(
            attribute.value == usual[name] for name, attribute in node.attributes.items()
        )
        if not is_usual or not (weight := find_weight(matrix, is_turned=True)):
            return None
        bias = self.vector(added, weight.columns)
        return None if added and bias is None else Projection(x, weight, bias)

    def _product(self, value: ir.Value) -> Projection | None:
        product, bias, (columns,) = value, None, self.shapes.of(value)[-1:] or [None]
        for first, second in (*both_orders(value, "Add"), *both_orders(value, "Sum")):
            found = self.vector(second, columns) if isinstance(columns, int) else None
            if found is not None and is_private(first):
                product, bias = first, found
        x, matrix = inputs_of(product, "MatMul", 2)
        weight = find_weight(matrix, is_turned=False)
        return Projection(x, weight, bias) if weight else None

    def norm(self, value: ir.Value) -> Norm | None:
        width = self.width(value)
        if width is None or width > MOST_WIDTH:
            return None
        found = self._layer_norm(value, width) or self._spelt_out_norm(value, width)
        is_like_x = found and self.shapes.dtype(found.x) == self.shapes.dtype(value)
        return found if is_like_x else None

    def _layer_norm(self, value: ir.Value, width: int) -> Norm | None:
        node = producer(value, "LayerNormalization")
        if node is None or len(node.outputs) > 1 or (x := node.inputs[0]) is None:
            return None
        given = [self.vector(v, width) for v in node.inputs[1:] if v is not None]
        rows = [row for row in given if row is not None]
        is_last = node.attributes.get_int("axis", -1) in (-1, len(self.shapes.of(value)) - 1)
        if not is_last or len(rows) < len(given):
            return None
        return Norm(x, np.stack(rows), node.attributes.get_float("epsilon", 1e-5), True)

    def _spelt_out_norm(self, value: ir.Value, width: int) -> Norm | None:
        """`weight * (x * (1 / sqrt(mean(x^2) + epsilon)))` in float32, perhaps of `x - mean(x)`.

        The cast back comes before the weight or after it.
        """
        for weight, normalised in both_orders(before_cast(value), "Mul"):
            if not (found := over_root_mean_square(normalised, self.shapes)):
                continue
            x, epsilon = found
            whole, centre = inputs_of(x, "Sub", 2)
            centred = whole is not None and _averaged(centre, self.shapes) is whole
            x = whole if centred else x
            if self.shapes.dtype(x) != self.shapes.dtype(value):
                x = before_cast(x) or x
            if (scale := self.vector(weight, width)) is not None:
                return Norm(x, scale[None], epsilon, centred)
        return None
