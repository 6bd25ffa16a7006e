"""Linear layers, with the norm before them and the bias, activation, gate or residual after."""

import enum
import math
from collections.abc import Callable

from onnx_ops.graph.builder import FLOAT, Attributes, Graph, Value
from onnx_ops.ops.norm import NORM_OPTIONS, RESIDUAL, ROWS, halves, normed, with_residual
from onnx_ops.ops.schema import OVERLAPS, Input, Inputs, Operator, Option, Shape, Shapes


class Activation(enum.IntEnum):
    """TsActivation"""

    IDENTITY = 0
    RELU = 1
    GELU = 2
    GELU_TANH = 3
    SILU = 4


_OPTIONAL = Input("norm", "rows width", prefix="Normed"), Input("bias", "columns", prefix="Biased")
_OPTIONS = (*NORM_OPTIONS, Option("invariant", False), OVERLAPS)
_ACTIVATION = Option("activation", 0)


def _activated(g: Graph, x: Value, attributes: Attributes) -> Value:
    """A function body serves every activation, so it computes them all and selects one."""
    if attributes["activation"] == Activation.IDENTITY:
        return x

    def times(a: Value, factor: float) -> Value:
        return g.op("Mul", a, g.real(factor))

    one, cubed = g.real(1.0), g.op("Mul", x, g.op("Mul", x, x))
    logit = times(g.op("Add", x, times(cubed, 0.044715)), math.sqrt(8 / math.pi))
    normal = times(g.op("Add", one, g.op("Erf", times(x, math.sqrt(0.5)))), 0.5)
    results = {
        Activation.RELU: g.op("Relu", x),
        Activation.GELU: g.op("Mul", x, normal),
        Activation.GELU_TANH: g.op("Mul", x, g.op("Sigmoid", logit)),
        Activation.SILU: g.op("Mul", x, g.op("Sigmoid", x)),
    }
    wanted = g.integer(attributes["activation"])
    for kind, result in results.items():
        x = g.op("Where", g.op("Equal", wanted, g.constant(kind)), result, x)
    return x


def _products(g: Graph, inputs: Inputs, attributes: Attributes, *weights: Value) -> Value:
    """Side by side, with the bias, in float32."""
    x = inputs["x"]
    if "norm" in inputs:
        x = g.cast_like(normed(g, x, inputs["norm"], attributes), x)
    result = g.cast(g.op("Concat", *(g.op("MatMul", x, w) for w in weights), axis=-1), FLOAT)
    return g.op("Add", result, g.cast(inputs["bias"], FLOAT)) if "bias" in inputs else result


def linear(g: Graph, inputs: Inputs, attributes: Attributes) -> list[Value]:
    result = _products(g, inputs, attributes, inputs["weight"])
    return [with_residual(g, _activated(g, result, attributes), inputs)]


def _gated(g: Graph, inputs: Inputs, attributes: Attributes, *weights: Value) -> list[Value]:
    gate, up = halves(g, _products(g, inputs, attributes, *weights))
    return [g.cast_like(g.op("Mul", _activated(g, gate, attributes), up), inputs["x"])]


def gated(g: Graph, inputs: Inputs, attributes: Attributes) -> list[Value]:
    return _gated(g, inputs, attributes, inputs["gate"], inputs["up"])


def joint_gated(g: Graph, inputs: Inputs, attributes: Attributes) -> list[Value]:
    return _gated(g, inputs, attributes, inputs["weight"])


def stacked(g: Graph, inputs: Inputs, attributes: Attributes) -> list[Value]:
    result = _products(g, inputs, attributes, *(inputs[name] for name in "qkv"))
    return [g.cast_like(result, inputs["x"])]


def head(g: Graph, inputs: Inputs, attributes: Attributes) -> list[Value]:
    return [_products(g, inputs, attributes, g.op("Transpose", inputs["weight"]))]


def _with_columns(axis: int, *names: str, parts: int = 1) -> Callable[[Shapes], list[Shape]]:
    def shapes_of(shapes: Shapes) -> list[Shape]:
        sizes = [(shapes[name] or [None, None])[axis] for name in names]
        known = [size for size in sizes if isinstance(size, int)]
        columns = sum(known) // parts if len(known) == len(sizes) else None
        return [None if (x := shapes["x"]) is None else [*x[:-1], columns]]

    return shapes_of


def _weights(*names: str) -> list[Input]:
    return [Input(name, "width columns") for name in names]


LINEAR = Operator(
    "Linear",
    (ROWS, *_weights("weight"), *_OPTIONAL, RESIDUAL, _ACTIVATION, *_OPTIONS),
    linear,
    _with_columns(1, "weight"),
)
GATED_LINEAR = Operator(
    "GatedLinear",
    (ROWS, *_weights("gate", "up"), *_OPTIONAL, _ACTIVATION, *_OPTIONS),
    gated,
    _with_columns(1, "gate"),
)
# Its weight is the gate's columns, and then its partner's.
JOINT_GATED_LINEAR = Operator(
    "JointGatedLinear",
    (ROWS, *_weights("weight"), *_OPTIONAL, _ACTIVATION, *_OPTIONS),
    joint_gated,
    _with_columns(1, "weight", parts=2),
)
STACKED_LINEAR = Operator(
    "StackedLinear",
    (ROWS, *_weights(*"qkv"), *_OPTIONAL, *_OPTIONS),
    stacked,
    _with_columns(1, *"qkv"),
)
# Its bias and its result are float32.
HEAD = Operator(
    "Head",
    (ROWS, Input("weight", "columns width"), *_OPTIONAL, *_OPTIONS),
    head,
    _with_columns(0, "weight"),
)
