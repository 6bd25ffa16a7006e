"""Reading and writing .onnx files of any size."""

import os
from pathlib import Path

import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError

_LARGEST_INSIDE = 2**31 - 2**26  # protobuf's limit, less room for the nodes


def require_model(path: str | os.PathLike[str]) -> None:
    if not os.path.isfile(path):
        raise FileNotFoundError(f"{path} is not a file; expected the path of an .onnx model")


def _weights(model: ir.Model) -> list[ir.TensorProtocol]:
    values = (value for graph in model.graphs() for value in graph.initializers.values())
    return [value.const_value for value in values if value.const_value is not None]


def load(path: Path) -> ir.Model:
    """Weights that lie beside the file are not read until they are needed."""
    require_model(path)
    try:
        proto = onnx.load(path, "protobuf", load_external_data=False)
    except DecodeError:
        proto = onnx.ModelProto()
    if not proto.graph.output or not proto.opset_import:
        raise ValueError(f"{path} is cut short, or is not an ONNX model; export it again")
    model = ir.from_proto(proto)
    ir.external_data.set_base_dir(model.graph, path.parent)
    for tensor in _weights(model):
        if isinstance(tensor, ir.ExternalTensor) and not (
            os.path.isfile(tensor.path)
            and os.path.getsize(tensor.path) >= (tensor.offset or 0) + tensor.nbytes
        ):
            raise ValueError(
                f"{tensor.path}, which holds the weights of {path.name}, is missing or cut short; "
                "copy or export it again"
            )
    return model


def save(model: ir.Model, path: Path) -> None:
    """Over 2 GB, the weights go to one file beside it, whose name ends in .data."""
    if sum(t.nbytes for t in _weights(model)) > _LARGEST_INSIDE:
        ir.save(model, os.fspath(path), "protobuf", external_data=f"{path.name}.data")
    else:
        ir.save(ir.external_data.load_to_model(model), os.fspath(path), "protobuf")
