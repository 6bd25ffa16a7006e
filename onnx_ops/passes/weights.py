"""Recognises a product's weight that our kernels take: a constant, or blocks of 8 or 4 bits."""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnx_ops.graph.builder import FLOAT_TYPES
from onnx_ops.graph.patterns import inputs_of, perm_of, producer
from onnx_ops.graph.rounding import BLOCK_SIZE
from onnx_ops.ops.norm import PIECE

_BITS = {(ir.DataType.INT8,): 8, (ir.DataType.UINT4, ir.DataType.UINT4): 4}
_ROW_BITS = 128  # a row of values is a multiple of this


@dataclass(frozen=True)
class Weight:
    values: ir.Value
    columns: int
    is_turned: bool  # whether it is `[columns, width]`, as a head has it
    bits: int | None = None
    scales: ir.Value | None = None
    zeros: ir.Value | None = None

    @property
    def piece(self) -> int:
        """Unless it is turned, a kernel takes multiples of so many columns."""
        return _ROW_BITS // self.bits if self.bits else PIECE

    def inputs(self, name: str) -> dict[str, ir.Value | None]:
        """For the node whose weight has this name."""
        values, zeros = self.values, self.zeros
        if zeros is not None:
            values, zeros = _in_pairs(values), _in_pairs(zeros)
        return {name: values, f"{name}_scales": self.scales, f"{name}_zeros": zeros}


def _matrix(value: ir.Value | None) -> ir.TensorProtocol | None:
    tensor = None if value is None or value.is_graph_input() else value.const_value
    return tensor if tensor is not None and len(tensor.shape) == 2 and tensor.size else None


def find_weight(value: ir.Value | None, *, is_turned: bool) -> Weight | None:
    """`value` is multiplied as it is, or with `is_turned` transposed."""
    if node := producer(value, "DequantizeLinear"):
        return None if is_turned else _quantised(node)
    if value is None or (tensor := _matrix(value)) is None or tensor.dtype not in FLOAT_TYPES:
        return None
    width, columns = tensor.shape.numpy()[:: -1 if is_turned else 1]
    return None if width % PIECE else Weight(value, columns, is_turned)


def _quantised(node: ir.Node) -> Weight | None:
    """A head that is tied to an embedding reads each of its parts through a Transpose."""
    given = [value for value in node.inputs if value is not None]
    if is_turned := all(perm_of(value) in ((), (1, 0)) and _turned(value) for value in given):
        given = list(map(_turned, given))
    tensors = [tensor for tensor in map(_matrix, given) if tensor is not None]
    blocks = node.attributes.get_int("axis", 1), node.attributes.get_int("block_size")
    if (
        len(tensors) < len(given)
        or blocks != (0, BLOCK_SIZE)
        or tensors[1].dtype not in FLOAT_TYPES
    ):
        return None
    bits = _BITS.get(tuple(tensor.dtype for tensor in (tensors[0], *tensors[2:])))
    width, columns = tensors[0].shape.numpy()[:: -1 if is_turned else 1]
    found = Weight(given[0], columns, is_turned, bits, *given[1:])
    fits_a_head = bits == 8 and width % (2 * BLOCK_SIZE) == 0
    fits = fits_a_head if is_turned else columns % found.piece == 0
    return found if bits and fits and width % PIECE == 0 else None


def _turned(value: ir.Value) -> ir.Value:
    return inputs_of(value, "Transpose", 1)[0]


def _in_pairs(value: ir.Value) -> ir.Value:
    """The same bytes as uint8, since a custom operator of ONNX Runtime takes no 4-bit type."""
    tensor, graph, name = value.const_value, value.graph, f"{value.name}.pairs"
    assert tensor is not None and graph is not None
    if name not in graph.initializers:
        rows, columns = tensor.shape.numpy()
        shape, dtype = ir.Shape([rows, columns // 2]), ir.DataType.UINT8
        pairs: ir.TensorProtocol
        if isinstance(tensor, ir.ExternalTensor):
            place = tensor.location, tensor.offset, tensor.length
            pairs = ir.ExternalTensor(
                *place, dtype, shape=shape, name=name, base_dir=tensor.base_dir
            )
        else:
            pairs = ir.Tensor(np.frombuffer(tensor.tobytes(), np.uint8).reshape(rows, -1))
        graph.register_initializer(ir.val(name, dtype, shape, const_value=pairs))
    return graph.initializers[name]
