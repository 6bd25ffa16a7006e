"""Reading and writing .onnx files of any size."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError

_LARGEST_INSIDE = 2**31 - 2**26  # protobuf's limit, less room for the nodes


def require_model(path: str | os.PathLike[str]) -> None:
    if not os.path.isfile(path):
        raise FileNotFoundError(f"{path} is not a file; expected the path of an .onnx model")


def load(path: Path) -> ir.Model:
    """Weights that lie beside the file are not read until they are needed."""
    require_model(path)
    try:
        proto = onnx.load(path, "protobuf", load_external_data=False)
    except DecodeError:
        proto = onnx.ModelProto()
    if not proto.graph.output:
        raise ValueError(f"{path} is cut short, or is not an ONNX model; export it again")
    model = ir.from_proto(proto)
    ir.external_data.set_base_dir(model.graph, path.parent)
    return model


def save(model: ir.Model, path: Path) -> None:
    """Over 2 GB, the weights go to one file beside it, whose name ends in .data."""
    weights = [v.const_value for g in model.graphs() for v in g.initializers.values()]
    if sum(t.nbytes for t in weights if t is not None) > _LARGEST_INSIDE:
        ir.save(model, os.fspath(path), "protobuf", external_data=f"{path.name}.data")
    else:
        ir.save(ir.external_data.load_to_model(model), os.fspath(path), "protobuf")


@contextlib.contextmanager
def staged_folder(folder: Path, last: str) -> Iterator[Path]:
    """A scratch folder whose files move into `folder` on success, the one named `last` last."""
    with tempfile.TemporaryDirectory(prefix=".export-", dir=folder) as staging:
        yield Path(staging)
        for file in sorted(Path(staging).iterdir(), key=lambda file: file.name == last):
            file.replace(folder / file.name)


@contextlib.contextmanager
def staged_file(path: Path) -> Iterator[Path]:
    """Where to write so that a failure leaves `path` as it was."""
    if not path.parent.is_dir() or path.is_dir():
        raise FileNotFoundError(f"cannot write {path}; give a file name in a folder that exists")
    with staged_folder(path.parent, last=path.name) as staging:
        yield staging / path.name
