"""The shapes in a model's main graph, followed through the arithmetic that exporters write.

ONNX's own inference loses a named axis at the first Reshape that has a -1.
"""

import itertools
import math
from collections import Counter
from collections.abc import Sequence

import numpy as np
import onnx
import onnx_ir as ir

from onnx_ops.ops.table import DOMAIN, VARIANTS
from onnx_ops.passes.arithmetic import Size, evaluate

_LARGEST_SHAPE = 16


def same(a: Sequence[Size], b: Sequence[Size]) -> bool:
    return None not in a and list(a) == list(b)


def _sizes(shape: ir.Shape | None) -> list[Size] | None:
    """Some exporters write -1 for a size that varies."""
    if shape is None:
        return None
    return [(n if n >= 0 else None) if isinstance(n, int) else n.value for n in shape]


def _quotient(whole: Sequence[Size], part: Sequence[Size]) -> Size:
    """The size that makes the product of `part` that of `whole`."""
    if None in (*whole, *part):
        return None
    above, below = (math.prod(n for n in ns if isinstance(n, int)) for ns in (whole, part))
    names, divided = (Counter(n for n in ns if isinstance(n, str)) for ns in (whole, part))
    if below == 0 or above % below or divided - names:
        return None
    left = list((names - divided).elements())
    if not left:
        return above // below
    return left[0] if len(left) == 1 and above == below else None


class Shapes:
    """A size that is not known gets a name of its own, so that it still equals itself."""

    def __init__(self, model: ir.Model, *, trusts_the_file: bool = False) -> None:
        """`trusts_the_file` takes what cannot be worked out from the shapes that it declares."""
        self._model, self._trusts_the_file = model, trusts_the_file
        values = (*model.graph.inputs, *(value for node in model.graph for value in node.outputs))
        taken = {size for value in values for size in _sizes(value.shape) or ()}
        self._names = (name for n in itertools.count() if (name := f"size.{n}") not in taken)
        self._shapes: dict[ir.Value, list[Size]] = {}
        self._types: dict[ir.Value, ir.DataType] = {}
        self._contents: dict[ir.Value, list[Size]] = {}  # of scalars and vectors of int64
        for value in (*model.graph.inputs, *model.graph.initializers.values()):
            self._note(value, value.dtype, _sizes(value.shape))
            if value.const_value is not None and not value.is_graph_input():
                self._note_constant(value, value.const_value)
        for node in model.graph:
            self._visit(node)
            for value in node.outputs:
                if value not in self._shapes:
                    self._note(value, None, None)

    def of(self, value: ir.Value | None) -> list[Size]:
        """Empty if not even the rank is known."""
        return [] if value is None else self._shapes.get(value, [])

    def has_rank(self, value: ir.Value) -> bool:
        return value in self._shapes

    def inherit(self, new: ir.Value, old: ir.Value) -> None:
        self._note(new, self._types.get(old), self._shapes.get(old))

    def dtype(self, value: ir.Value | None) -> ir.DataType | None:
        return None if value is None else self._types.get(value)

    def _note(self, value: ir.Value, dtype: ir.DataType | None, shape: list[Size] | None) -> None:
        if self._trusts_the_file:
            dtype, declared = dtype or self._types.get(value, value.dtype), _sizes(value.shape)
            if shape is None or declared is None or len(shape) != len(declared):
                shape = declared if shape is None else shape
            else:
                shape = [d if n is None else n for n, d in zip(shape, declared, strict=True)]
        if dtype is not None:
            self._types[value] = dtype
        if shape is not None:
            self._shapes[value] = [next(self._names) if n is None else n for n in shape]

    def _note_constant(self, value: ir.Value, tensor: ir.TensorProtocol) -> None:
        self._note(value, tensor.dtype, list(map(int, tensor.shape.dims)))  # type: ignore[arg-type]
        is_small = len(tensor.shape) <= 1 and tensor.size <= _LARGEST_SHAPE
        if tensor.dtype == ir.DataType.INT64 and is_small:
            self._contents[value] = tensor.numpy().reshape(-1).tolist()

    def _visit(self, node: ir.Node) -> None:
        inputs = [value for value in node.inputs if value is not None]
        if any(value not in self._types for value in inputs):
            return
        if node.domain == DOMAIN and node.op_type in VARIANTS:
            self._visit_fused(node, inputs)
        elif node.domain != "":
            return
        elif node.op_type == "Constant":
            if (tensor := ir.convenience.get_const_tensor(node.outputs[0])) is not None:
                self._note_constant(node.outputs[0], tensor)
        else:
            finders = {"Reshape": self._reshaped, "Expand": self._expanded, "Tile": self._tiled}
            if (find := finders.get(node.op_type)) and inputs[1] in self._contents:
                self._note(node.outputs[0], self._types[inputs[0]], find(node, inputs))
            else:
                self._ask_onnx(node, inputs)
            if (contents := self._evaluate(node, inputs)) is not None:
                self._contents[node.outputs[0]] = contents

    def _visit_fused(self, node: ir.Node, inputs: list[ir.Value]) -> None:
        operator, given = VARIANTS[node.op_type]
        named = zip(operator.input_names(given), map(self._shapes.get, inputs), strict=False)
        shapes, likes = operator.shapes(dict(named)), operator.typed_like(inputs)
        types = [*(self._types[like] for like in likes), ir.DataType.FLOAT]  # the lse's is last
        for output, dtype, shape in zip(node.outputs, types, shapes, strict=False):
            self._note(output, dtype, shape)

    def _reshaped(self, node: ir.Node, inputs: list[ir.Value]) -> list[Size] | None:
        before, after = self._shapes.get(inputs[0]), list(self._contents[inputs[1]])
        if not node.attributes.get_int("allowzero", 0):
            after = [n if n != 0 else before[i] if before else None for i, n in enumerate(after)]
        if -1 in after:
            rest = [n for n in after if n != -1]
            after[after.index(-1)] = None if before is None else _quotient(before, rest)
        return after

    def _expanded(self, node: ir.Node, inputs: list[ir.Value]) -> list[Size] | None:
        def joined(a: Size, b: Size) -> Size:
            fixed = [n for n in (a, b) if isinstance(n, int) and n != 1]
            return fixed[0] if fixed else a if b in (1, a) else b if a == 1 else None

        if inputs[0] not in self._shapes:
            return None
        backwards = (reversed(sizes) for sizes in (self.of(inputs[0]), self._contents[inputs[1]]))
        return [joined(a, b) for a, b in itertools.zip_longest(*backwards, fillvalue=1)][::-1]

    def _tiled(self, node: ir.Node, inputs: list[ir.Value]) -> list[Size] | None:
        if len(sizes := self.of(inputs[0])) != len(repeats := self._contents[inputs[1]]):
            return None
        return [
            n if times == 1 else n * times if type(n) is int and type(times) is int else None
            for n, times in zip(sizes, repeats, strict=True)
        ]

    def _ask_onnx(self, node: ir.Node, inputs: list[ir.Value]) -> None:
        if any(a.type == ir.AttributeType.GRAPH for a in node.attributes.values()):
            return
        types = {
            str(value.name): onnx.helper.make_tensor_type_proto(
                self._types[value], self._shapes.get(value)
            )
            for value in inputs
        }
        constants = {
            str(value.name): onnx.numpy_helper.from_array(
                np.array(numbers, np.int64).reshape(-1 if self.of(value) else ())
            )
            for value in inputs
            if (numbers := self.numbers(value)) is not None
        }
        try:
            # Before opset 16, these two have no shape inference of their own.
            opset = 16 if node.op_type.endswith("OrEqual") else self._model.opset_imports[""]
            schema = onnx.defs.get_schema(node.op_type, opset)
            found = onnx.shape_inference.infer_node_outputs(
                schema, ir.to_proto(node), types, constants
            )
        except (
            onnx.defs.SchemaError,
            onnx.checker.ValidationError,
            onnx.shape_inference.InferenceError,
        ):
            return  # the runtime says what is wrong, if anything is
        for output in node.outputs:
            if (proto := found.get(str(output.name))) and proto.tensor_type.elem_type:
                shape = _sizes(ir.serde.deserialize_type_proto_for_shape(proto))
                self._note(output, ir.DataType(proto.tensor_type.elem_type), shape)

    def contents(self, value: ir.Value) -> list[Size] | None:
        """Of a short vector of sizes."""
        return self._contents.get(value)

    def numbers(self, value: ir.Value) -> list[int] | None:
        """The contents of a short vector of sizes, if they are fixed."""
        contents = self._contents.get(value, [None])
        numbers = [n for n in contents if isinstance(n, int)]
        is_fixed = len(numbers) == len(contents) and self.dtype(value) == ir.DataType.INT64
        return numbers if is_fixed else None

    def _evaluate(self, node: ir.Node, inputs: list[ir.Value]) -> list[Size] | None:
        """The contents of a node's result, if it only moves sizes about."""
        if node.op_type == "Shape":
            start, end = node.attributes.get_int("start", 0), node.attributes.get_int("end")
            return self.of(inputs[0])[start:end] if inputs[0] in self._shapes else None
        result = self._shapes.get(node.outputs[0], [None])
        length = result[0] if result else 1
        if len(result) > 1 or not isinstance(length, int) or length > _LARGEST_SHAPE:
            return None
        if inputs != list(node.inputs) or any(value not in self._contents for value in inputs):
            return None
        return evaluate(node, [self._contents[value] for value in inputs], length)
