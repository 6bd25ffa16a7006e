"""Loads a graph to rewrite it, and leaves its large weights where they lie in the file.

Parsing the weights and serialising them for ONNX Runtime would double the time and the memory of a
load. So this steps over them, and declares each as external data at its place in the same file.
"""

import mmap
import os
import weakref
from collections.abc import Iterator
from pathlib import Path

import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError

from onnx_ops.graph import files

_LARGE = 2**16
_GRAPH = onnx.ModelProto.GRAPH_FIELD_NUMBER
_INITIALIZER = onnx.GraphProto.INITIALIZER_FIELD_NUMBER
_RAW_DATA = onnx.TensorProto.RAW_DATA_FIELD_NUMBER


class ModelFile:
    """Stays open, so that it loads the same model even after its folder is removed or replaced."""

    def __init__(self, path: Path) -> None:
        files.require_model(path)
        self.path, self._descriptor = path.absolute(), os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)

    def load(self) -> ir.Model:
        opened = os.fstat(self._descriptor)
        is_there = self.path.exists() and os.path.samestat(opened, self.path.stat())
        try:
            with mmap.mmap(self._descriptor, 0, access=mmap.ACCESS_READ) as data:
                # ONNX refuses external data in a file that has several names.
                refers = is_there and opened.st_nlink == 1
                proto = _parse(data, self.path.name) if refers else onnx.load_from_string(data[:])
        except (DecodeError, IndexError, KeyError, ValueError):
            proto = onnx.ModelProto()
        if not is_there and any(tensor.external_data for tensor in proto.graph.initializer):
            raise FileNotFoundError(f"{self.path} was removed or replaced; open the folder again")
        return files.located(proto, self.path)


def _parse(data: mmap.mmap, name: str) -> onnx.ModelProto:
    model = onnx.ModelProto()
    for number, whole, content in _fields(data, slice(0, len(data))):
        if number != _GRAPH:
            model.MergeFromString(data[whole])
            continue
        for kind, field, tensor in _fields(data, content):
            if kind == _INITIALIZER:
                _parse_tensor(data, tensor, name, model.graph.initializer.add())
            else:
                model.graph.MergeFromString(data[field])
    return model


def _parse_tensor(data: mmap.mmap, span: slice, name: str, tensor: onnx.TensorProto) -> None:
    for number, whole, content in _fields(data, span):
        if number != _RAW_DATA or (length := content.stop - content.start) < _LARGE:
            tensor.MergeFromString(data[whole])
            continue
        for key, value in (("location", name), ("offset", content.start), ("length", length)):
            tensor.external_data.add(key=key, value=str(value))
    if tensor.external_data and not tensor.raw_data:
        tensor.data_location = onnx.TensorProto.EXTERNAL


def _fields(data: mmap.mmap, span: slice) -> Iterator[tuple[int, slice, slice]]:
    """Each field of a protobuf message: its number, where it lies, and where its content does."""
    end = span.start
    while (start := end) < span.stop:
        tag, content = _varint(data, start)
        if tag & 7 == 0:
            end = _varint(data, content)[1]
        elif tag & 7 == 2:
            length, content = _varint(data, content)
            end = content + length
        else:
            end = content + {1: 8, 5: 4}[tag & 7]
        if end > span.stop:
            raise DecodeError
        yield tag >> 3, slice(start, end), slice(content, end)


def _varint(data: mmap.mmap, start: int) -> tuple[int, int]:
    """Its value, and where it ends."""
    value = 0
    for count in range(10):
        value |= (data[start + count] & 0x7F) << 7 * count
        if data[start + count] < 0x80:
            return value, start + count + 1
    raise DecodeError
