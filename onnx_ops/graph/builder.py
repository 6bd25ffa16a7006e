"""The small graph-building interface that every lowering is written against.

One implementation here builds ONNX IR nodes, for function bodies and the dynamo exporter; the
TorchScript exporter has its own in `te_softmax`.
"""

import abc
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import numpy.typing as npt
import onnx_ir as ir

Value = Any  # whatever the implementation uses for an edge of its graph
FLOAT, INT64, BOOL = int(ir.DataType.FLOAT), int(ir.DataType.INT64), int(ir.DataType.BOOL)
FLOAT_TYPES = (ir.DataType.FLOAT, ir.DataType.FLOAT16, ir.DataType.BFLOAT16)
INT8 = int(ir.DataType.INT8)


@dataclass(frozen=True)
class Ref:
    """An attribute whose value a function body takes from the node that calls it."""

    name: str
    type: ir.AttributeType


Attribute = int | float | tuple[int, ...] | Ref
Attributes = Mapping[str, Attribute]


class Graph(abc.ABC):
    opset: int

    @abc.abstractmethod
    def node(
        self,
        op_type: str,
        inputs: Sequence[Value],
        attributes: Mapping[str, Any],
        *,
        domain: str = "",
        outputs: int = 1,
    ) -> Sequence[Value]:
        """Adds a node. A NumPy array among the attributes is a tensor."""

    @abc.abstractmethod
    def dtype(self, value: Value) -> int | None:
        """The ONNX element type, if it is known."""

    @abc.abstractmethod
    def size(self, value: Value, axis: int) -> int | None:
        """The length of an axis, if it is known to be fixed."""

    def op(self, op_type: str, *inputs: Value, **attributes: Any) -> Value:
        return self.node(op_type, inputs, attributes)[0]

    def constant(self, value: npt.ArrayLike, dtype: npt.DTypeLike = np.int64) -> Value:
        return self.op("Constant", value=np.array(value, dtype))

    def integer(self, value: Attribute) -> Value:
        return (
            self.op("Constant", value_int=value) if isinstance(value, Ref) else self.constant(value)
        )

    def real(self, value: Attribute) -> Value:
        if isinstance(value, Ref):
            return self.op("Constant", value_float=value)
        return self.constant(value, np.float32)

    def cast(self, value: Value, to: int) -> Value:
        return value if self.dtype(value) == to else self.op("Cast", value, to=to)

    def cast_like(self, value: Value, like: Value) -> Value:
        """Casts a float32 value to the type of `like`."""
        dtype = self.dtype(like)
        if dtype is None:
            return self.op("CastLike", value, like)
        return value if dtype == FLOAT else self.op("Cast", value, to=dtype)

    def length(self, value: Value, axis: int) -> Value:
        """The length of an axis, as a scalar."""
        return self.op("Gather", self.op("Shape", value), self.constant(axis))

    def shape(self, *lengths: Value) -> Value:
        return self.op("Concat", *(self.unsqueeze(n, 0) for n in lengths), axis=0)

    def reshape(self, value: Value, *lengths: Value) -> Value:
        return self.op("Reshape", value, self.shape(*lengths), allowzero=1)

    def unsqueeze(self, value: Value, *axes: int) -> Value:
        return self.op("Unsqueeze", value, self.constant(axes))

    def squeeze(self, value: Value, *axes: int) -> Value:
        return self.op("Squeeze", value, self.constant(axes))

    def row_max(self, value: Value) -> Value:
        """Along the last axis, which is kept. Opset 18 made the axes an input."""
        if self.opset < 18:
            return self.op("ReduceMax", value, axes=(-1,))
        return self.op("ReduceMax", value, self.constant([-1]))

    def count_to(self, end: Value) -> Value:
        return self.op("Range", self.constant(0), end, self.constant(1))


class IrGraph(Graph):
    """Appends ONNX IR nodes to a list."""

    def __init__(self, nodes: list[ir.Node], opset: int) -> None:
        self._nodes = nodes
        self.opset = opset

    def node(
        self,
        op_type: str,
        inputs: Sequence[Value],
        attributes: Mapping[str, Any],
        *,
        domain: str = "",
        outputs: int = 1,
    ) -> Sequence[Value]:
        node = ir.Node(
            domain,
            op_type,
            inputs,
            [ir_attribute(name, value) for name, value in attributes.items()],
            num_outputs=outputs,
            version=1 if domain else self.opset,
        )
        self._nodes.append(node)
        return list(node.outputs)

    def dtype(self, value: Value) -> int | None:
        return None if value.dtype is None else int(value.dtype)

    def size(self, value: Value, axis: int) -> int | None:
        size = None if value.shape is None else value.shape[axis]
        return size if isinstance(size, int) and size >= 0 else None


def ir_attribute(name: str, value: Any) -> ir.Attr:
    if isinstance(value, Ref):
        return ir.RefAttr(name, value.name, value.type)
    if isinstance(value, np.ndarray):
        return ir.AttrTensor(name, ir.tensor(value))
    return ir.convenience.convert_attribute(name, value)
