"""ONNX export. Importing this teaches both of torch's exporters our operators."""

import io
import os
import warnings
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir
import torch

from onnx_ops import passes
from onnx_ops.artifact import staging
from onnx_ops.ops import functions
from onnx_ops.ops.table import OLDEST_FUSED_OPSET
from te_softmax.exporting import dynamo, rewrites, sdpa, torchscript
from te_softmax.exporting.translations import FUSED

_UNREGISTERED = dynamo.register()
torchscript.register()


def export(
    model: torch.nn.Module | torch.export.ExportedProgram,
    args: Any = (),
    path: str | os.PathLike[str] | io.BytesIO | None = None,
    **keywords: Any,
) -> torch.onnx.ONNXProgram | None:
    """`torch.onnx.export`, with the same keywords, writing our operators as fused nodes.

    The file also holds each node's meaning in standard operators, so it runs without our library.
    PyTorch's own SDPA, `nn.MultiheadAttention` and `nn.Transformer*` become fused nodes too. It
    warns if the file has none.
    """
    destination: Any = keywords.pop("f", path)
    is_fused = False
    if _UNREGISTERED:
        own = keywords.get("custom_translation_table") or {}
        keywords["custom_translation_table"] = _UNREGISTERED | own
    takes_sdpa = (keywords.get("opset_version") or OLDEST_FUSED_OPSET) >= OLDEST_FUSED_OPSET
    if takes_sdpa and isinstance(model, torch.export.ExportedProgram):
        model, takes_sdpa = sdpa.with_our_attention(model), False
    # The exporter writes elsewhere, so that a failed export leaves `path` as it was.
    is_file = isinstance(destination, str | os.PathLike)
    with staging.staged_file(Path(destination)) if is_file else nullcontext() as staged:
        target: Any = str(staged) if is_file else None if destination is None else io.BytesIO()
        token = FUSED.set(True)
        try:
            with (
                nullcontext() if keywords.get("dynamo", True) else rewrites.Rewritten(),
                sdpa.OurAttention() if takes_sdpa else nullcontext(),
            ):
                program = torch.onnx.export(model, args, target, **keywords)
        finally:
            FUSED.reset(token)
        if target is not None:
            source = target if is_file else io.BytesIO(target.getvalue())
            written = ir.from_proto(onnx.load(source, "protobuf", load_external_data=False))
            is_fused = _finish(written)
            if is_file:
                onnx.save(ir.to_proto(written), target, "protobuf")
            else:
                destination.write(ir.to_proto(written).SerializeToString())
    if program is not None:
        is_fused = _finish(program.model)
    if not is_fused:
        warnings.warn(
            f"{type(model).__name__} reaches none of te_softmax's operators, so its export has no "
            "fused node and will not use our kernels. Call te_softmax.attention or PyTorch's "
            "SDPA in it, load a transformers model with attn_implementation='te_softmax', or run "
            "`te-softmax fuse` on the file",
            stacklevel=2,
        )
    return program


def _finish(model: ir.Model) -> bool:
    """Returns whether the model has a fused node."""
    passes.check_caches_are_returned(model)
    passes.expand_weights(model)
    passes.absorb_transposes(model)
    passes.absorb_splits(model)
    functions.add_functions(model)
    return bool(functions.fused_nodes(model))
