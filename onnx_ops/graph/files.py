"""Reading and writing .onnx files of any size."""

import os
from collections.abc import Callable, Iterator
from pathlib import Path

import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError

from onnx_ops.graph import streaming

_LARGEST_INSIDE = 2**31 - 2**26  # protobuf's limit, less room for the nodes
_SMALL_WEIGHT, _SMALL_ATTRIBUTE = 2**8, 2**16  # bytes that stay inside even so

Replacer = Callable[[ir.TensorProtocol], ir.TensorProtocol]


def require_model(path: str | os.PathLike[str]) -> None:
    if not os.path.isfile(path):
        raise FileNotFoundError(f"{path} is not a file; expected the path of an .onnx model")


def require_beside(file: Path, model: Path) -> Path:
    """Follows the links to a file that belongs to `model`, and refuses one that lies elsewhere.

    As in ONNX Runtime, a model that is a link has two folders: its own and its target's. In the
    Hugging Face cache, every file is a link into one folder.
    """
    real = Path(os.path.realpath(file))
    if not any(real.is_relative_to(folder) for folder in _folders(model)):
        raise ValueError(
            f"{file} is outside the folder of {model.name}, at {real}; if you trust it, put that "
            "file itself beside the model"
        )
    return real


def _folders(model: Path) -> list[Path]:
    return [model.parent.resolve(), model.resolve().parent]


def weights_folder(model: Path) -> Path:
    """Where the locations of the weights start, once `load` has followed their links."""
    return Path(os.path.commonpath(_folders(model)))


def load(path: Path) -> ir.Model:
    """Weights that lie beside the file are not read until they are needed."""
    require_model(path)
    try:
        proto = onnx.load(path, "protobuf", load_external_data=False)
    except DecodeError:
        proto = onnx.ModelProto()
    return located(proto, path)


def located(proto: onnx.ModelProto, path: Path) -> ir.Model:
    """What was parsed of the file at `path`, with the weights that lie beside it checked."""
    if not proto.graph.output or not proto.opset_import:
        raise ValueError(f"{path} is cut short, or is not an ONNX model; export it again")
    model = ir.from_proto(proto)
    replace_tensors(model, lambda tensor: _located(tensor, path))
    return model


def _located(tensor: ir.TensorProtocol, model: Path) -> ir.TensorProtocol:
    if not isinstance(tensor, ir.ExternalTensor):
        return tensor
    named, folder = model.parent / tensor.location, weights_folder(model)
    real = require_beside(named, model)
    if not real.is_file() or real.stat().st_size < (tensor.offset or 0) + tensor.nbytes:
        raise ValueError(
            f"{named}, which holds the weights of {model.name}, is missing or cut short; "
            "copy or export it again"
        )
    return ir.ExternalTensor(
        os.fspath(real.relative_to(folder)),
        tensor.offset,
        tensor.length,
        tensor.dtype,
        shape=tensor.shape,
        name=tensor.name,
        doc_string=tensor.doc_string,
        metadata_props=tensor.metadata_props,
        base_dir=folder,
    )


def from_proto(proto: onnx.ModelProto) -> ir.Model:
    """Weights that it has not loaded may lie only in the working folder, as in ONNX Runtime."""
    if not isinstance(proto, onnx.ModelProto):
        raise TypeError(f"model is a {type(proto).__name__}; expected what onnx.load returns")
    model = ir.from_proto(proto)
    for tensor in _tensors(model):
        if isinstance(tensor, ir.ExternalTensor):
            tensor.base_dir = os.curdir
    return model


def weight_files(model: ir.Model) -> set[Path]:
    """The files beside a loaded model that hold its weights."""
    return {Path(t.path) for t in _tensors(model) if isinstance(t, ir.ExternalTensor)}


def save(model: ir.Model, path: Path) -> None:
    """Over 2 GB, the weights go to one file beside it, whose name ends in .data."""
    tensors, moved = _tensors(model), {}
    if sum(tensor.nbytes for tensor in tensors) > _LARGEST_INSIDE:
        weights = {id(v.const_value) for g in _graphs(model) for v in g.initializers.values()}
        large = {
            id(tensor): tensor
            for tensor in tensors
            if tensor.dtype != ir.DataType.STRING
            and tensor.nbytes > (_SMALL_WEIGHT if id(tensor) in weights else _SMALL_ATTRIBUTE)
        }
        written = ir.external_data.convert_tensors_to_external(
            list(large.values()), path.parent, f"{path.name}.data"
        )
        moved = dict(zip(large, written, strict=True))
    replace_tensors(model, lambda t: moved[id(t)] if id(t) in moved else in_memory(t))
    streaming.write(model, path)


def in_memory(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
    if not isinstance(tensor, ir.ExternalTensor):
        return tensor
    return ir.external_data.convert_tensors_from_external([tensor])[0]


def replace_tensors(model: ir.Model, replacer: Replacer) -> None:
    """Reaches initializers and attributes, in subgraphs and functions too."""
    for graph in _graphs(model):
        for value in graph.initializers.values():
            if value.const_value is not None:
                value.const_value = replacer(value.const_value)
    of_nodes = [node.attributes for graph in _graphs(model) for node in graph]
    for attributes in (*of_nodes, *(function.attributes for function in model.functions.values())):
        for name, old in list(attributes.items()):
            if old.value is not None and old.type == ir.AttributeType.TENSOR:
                attributes[name] = ir.AttrTensor(name, replacer(old.value), old.doc_string)
            elif old.value is not None and old.type == ir.AttributeType.TENSORS:
                tensors = [replacer(tensor) for tensor in old.value]
                attributes[name] = ir.AttrTensors(name, tensors, old.doc_string)


def _graphs(model: ir.Model) -> Iterator[ir.Graph]:
    for graph in (model.graph, *(function.graph for function in model.functions.values())):
        yield graph
        yield from graph.subgraphs()


def _tensors(model: ir.Model) -> list[ir.TensorProtocol]:
    found: list[ir.TensorProtocol] = []

    def note(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
        found.append(tensor)
        return tensor

    replace_tensors(model, note)
    return found
