"""The linear operators on 8-bit and 4-bit weights, which are `(values - zeros) * scales`.

Each block along the sum shares a scale and a zero. 8-bit values have no zeros. 4-bit values and
zeros come as uint8, with two columns in a byte, as ONNX stores them.
"""

import functools

from onnx_ops.graph.builder import FLOAT, INT64, Attributes, Graph, Value
from onnx_ops.graph.rounding import BLOCK_SIZE
from onnx_ops.ops.linear import GATED_LINEAR, HEAD, JOINT_GATED_LINEAR, LINEAR, STACKED_LINEAR
from onnx_ops.ops.schema import Input, Inputs, Operator, Shape, Shapes


def _unpacked(g: Graph, pairs: Value) -> Value:
    """The first of a pair is in the low half."""
    pairs, sixteen = g.unsqueeze(g.cast(pairs, INT64), 2), g.constant(16)
    halves = g.op("Concat", g.op("Mod", pairs, sixteen), g.op("Div", pairs, sixteen), axis=2)
    return g.op("Flatten", halves)


def _widened(g: Graph, inputs: Inputs, name: str, axis: int) -> Value:
    values = inputs[name]
    blocks = g.op("Div", g.count_to(g.length(values, axis)), g.constant(BLOCK_SIZE))
    if (zeros := inputs.get(f"{name}_zeros")) is not None:
        values = g.op("Sub", _unpacked(g, values), g.op("Gather", _unpacked(g, zeros), blocks))
    scales = g.op("Gather", g.cast(inputs[f"{name}_scales"], FLOAT), blocks, axis=axis)
    return g.cast_like(g.op("Mul", g.cast(values, FLOAT), scales), inputs["x"])


def _quantised(plain: Operator, bits: int) -> Operator:
    weights, axis = plain.inputs[1:], int(plain is HEAD)
    x, rest = plain.arguments[0], plain.arguments[len(plain.inputs) :]
    suffixes = ("_scales", "", "_zeros")[: 2 if bits == 8 else 3]
    parts = [Input(name + suffix, "rows columns") for suffix in suffixes for name in weights]

    def lower(g: Graph, inputs: Inputs, attributes: Attributes) -> list[Value]:
        wide = {name: _widened(g, inputs, name, axis) for name in weights}
        return plain.lower(g, {**inputs, **wide}, attributes)

    def shapes(given: Shapes) -> list[Shape]:
        return plain.shapes({**given, **{name: given[f"{name}_scales"] for name in weights}})

    return Operator(f"Int{bits}{plain.base_name}", (x, *parts, *rest), lower, shapes)


@functools.cache
def with_bits(plain: Operator, bits: int | None) -> Operator:
    """None is for weights in the model's type."""
    return _quantised(plain, bits) if bits else plain


LINEARS = (
    *(
        with_bits(plain, bits)
        for plain in (LINEAR, GATED_LINEAR, JOINT_GATED_LINEAR, STACKED_LINEAR)
        for bits in (None, 8, 4)
    ),
    HEAD,
    with_bits(HEAD, 8),
)
