"""Writes a transformers model, its tokenizer and their manifest as a folder."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from onnx_ops.artifact.manifest import (
    DATA_FILE,
    GENERATION,
    MANIFEST_FILE,
    MODEL_FILE,
    TOKENIZER_FILE,
)
from onnx_ops.artifact.staging import require_folder, staged_folder
from onnx_ops.generation import checkpoint
from te_softmax.huggingface import attention, decoder, encoder, loading, manifest, verification
from te_softmax.huggingface import tokenizer as tokenizer_files


def export_folder(
    name_or_model: object,
    out_dir: Path,
    dtype_or_name: torch.dtype | str | None,
    tokenizer: Any,
    trust_remote_code: bool,
    task: str | None,
    verify: bool,
    progress: Callable[[str], None],
) -> Path:
    dtype = loading.dtype(dtype_or_name)
    require_folder(out_dir)  # before the download
    outdated = [DATA_FILE] if (out_dir / MANIFEST_FILE).is_file() else []
    progress("Loading the model")
    model, task = loading.model(name_or_model, dtype, task, trust_remote_code)
    tokenizer = loading.tokenizer(tokenizer, model.name_or_path, trust_remote_code)
    described = manifest.describe(model, task, dtype, tokenizer, name_or_model)
    checkpoint.warn_of_the_rest(described)
    check = verification.quick_check(model, described) if verify else None
    attention.register()
    trace = (decoder.trace if task == GENERATION else encoder.trace)(model, described)

    with staged_folder(out_dir, last=MANIFEST_FILE, outdated=outdated) as staging:
        progress("Writing the graph")
        trace.write(staging / MODEL_FILE)
        if tokenizer is not None:
            tokenizer_files.save(tokenizer, staging / TOKENIZER_FILE)
        described.write(staging)
        del model, trace
        if check is not None and not (report := check.run(staging, None, progress)).ok:
            raise RuntimeError(
                f"the export does not match the model, so nothing was written\n{report}"
            )
    return out_dir
