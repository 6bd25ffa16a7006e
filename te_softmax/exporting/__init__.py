"""ONNX export. Importing this teaches both of torch's exporters our operators."""

import contextlib
import io
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir
import torch

from onnx_ops import functions, rewrites, staging
from te_softmax.exporting import dynamo, torchscript
from te_softmax.exporting.translations import FUSED

dynamo.register()
torchscript.register()


def export(
    model: torch.nn.Module | torch.export.ExportedProgram,
    args: Any = (),
    path: str | os.PathLike[str] | io.BytesIO | None = None,
    **keywords: Any,
) -> torch.onnx.ONNXProgram | None:
    """`torch.onnx.export`, with the same keywords, writing our operators as fused nodes.

    The file also holds each node's meaning in standard operators, so it runs without our library.
    """
    path = keywords.pop("f", path)
    with _staged(path) as target:
        token = FUSED.set(True)
        try:
            program = torch.onnx.export(model, args, target, **keywords)
        finally:
            FUSED.reset(token)
        if isinstance(target, io.BytesIO):
            target.seek(0)
            finished = _finished(onnx.load(target))
            target.seek(0)
            target.truncate()
            onnx.save(finished, target)
        elif target is not None:
            written = onnx.load(target, "protobuf", load_external_data=False)
            onnx.save(_finished(written), target, "protobuf")
    if program is not None:
        _finish(program.model)
    return program


def _finish(model: ir.Model) -> None:
    rewrites.check_caches_are_returned(model)
    rewrites.absorb_transposes(model)
    rewrites.absorb_splits(model)
    functions.add_functions(model)


def _finished(proto: onnx.ModelProto) -> onnx.ModelProto:
    model = ir.from_proto(proto)
    _finish(model)
    return ir.to_proto(model)


@contextlib.contextmanager
def _staged(path: Any) -> Iterator[Any]:
    """Where to write so that a failed export leaves `path` as it was."""
    if path is None:
        yield None
    elif isinstance(path, str | os.PathLike):
        with staging.staged_file(Path(path)) as staged:
            yield str(staged)
    else:
        buffer = io.BytesIO()
        yield buffer
        path.write(buffer.getvalue())
