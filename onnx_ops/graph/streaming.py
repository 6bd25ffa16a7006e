"""Writes a model as one file, one large weight at a time.

protobuf would first hold all of them twice.
"""

from pathlib import Path
from typing import Any, cast

import onnx
import onnx_ir as ir

_LARGE = 2**16


def _header(field: int, length: int) -> bytes:
    """What precedes a field of `length` bytes."""
    encoded = bytearray([field << 3 | 2])
    while length >= 0x80:
        encoded.append(length & 0x7F | 0x80)
        length >>= 7
    return bytes([*encoded, length])


def _before_data(value: ir.Value, tensor: ir.TensorProtocol) -> bytes:
    described = onnx.TensorProto(name=value.name, data_type=tensor.dtype, dims=tensor.shape.numpy())
    start = described.SerializeToString()
    start += _header(onnx.TensorProto.RAW_DATA_FIELD_NUMBER, tensor.nbytes)
    return _header(onnx.GraphProto.INITIALIZER_FIELD_NUMBER, len(start) + tensor.nbytes) + start


def _is_large(tensor: ir.TensorProtocol) -> bool:
    """One that was parsed from a file keeps its form, and its notes."""
    return isinstance(tensor, ir.Tensor | ir.PackedTensor) and tensor.nbytes >= _LARGE


def write(model: ir.Model, path: Path) -> None:
    initializers = model.graph.initializers
    large = {
        value: value.const_value
        for value in initializers.values()
        if value.const_value is not None and _is_large(value.const_value)
    }
    for value in large:
        del initializers[str(value.name)]
    proto = ir.to_proto(model)
    initializers.update({str(value.name): value for value in large})
    graph = proto.graph.SerializeToString()
    proto.ClearField("graph")
    weights = [(_before_data(value, tensor), tensor) for value, tensor in large.items()]
    length = len(graph) + sum(len(start) + tensor.nbytes for start, tensor in weights)
    with path.open("wb") as file:
        file.write(proto.SerializeToString())
        file.write(_header(onnx.ModelProto.GRAPH_FIELD_NUMBER, length) + graph)
        for start, tensor in weights:
            file.write(start)
            cast("ir.Tensor[Any]", tensor).tofile(file)
