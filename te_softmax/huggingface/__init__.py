"""transformers models. That package is slow to import, so it is imported on first use."""

import os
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
    Manifest,
)
from onnx_ops.artifact.staging import require_folder, staged_folder
from onnx_ops.generation.checks import whole
from te_softmax.exporting.verification import Report

DEFAULT_MAX_LENGTH = 8192


def _silent(stage: str) -> None:
    pass


def register_transformers() -> None:
    """Makes `attn_implementation="te_softmax"` available to transformers models."""
    from te_softmax.huggingface import attention

    attention.register()


def export_pretrained(
    name_or_model: str | os.PathLike[str] | torch.nn.Module,
    out_dir: str | os.PathLike[str],
    *,
    dtype: torch.dtype | str | None = None,
    tokenizer: Any = None,
    trust_remote_code: bool = False,
    task: str | None = None,
    verify: bool = False,
    progress: Callable[[str], None] | None = None,
) -> Path:
    """Writes a model as a folder for ONNX Runtime, and returns the folder.

    A decoder's is for `onnx_ops.Generator`. An encoder's `model.onnx` takes padded batches.

    Args:
        name_or_model: a name on the Hugging Face Hub, a checkpoint folder, or a loaded model,
            which is left as it is.
        dtype: float32 unless given; float16, or bfloat16 for CUDA only.
        tokenizer: a tokenizer or its name. Defaults to the one saved with the model, if any.
        task: an encoder's head, such as "features". Defaults to the checkpoint's own.
        verify: first compare the export to the model on a few short inputs, and fail if it differs.
        progress: is told of each stage as it starts.
    """
    from te_softmax.huggingface import decoder, encoder, loading, manifest, verification
    from te_softmax.huggingface import tokenizer as tokenizer_files

    if out_dir == "":
        raise ValueError("out_dir is empty; give the folder to export into")
    folder, dtype, progress = Path(out_dir).expanduser(), loading.dtype(dtype), progress or _silent
    require_folder(folder)  # before the download
    outdated = [DATA_FILE] if (folder / MANIFEST_FILE).is_file() else []
    progress("Loading the model")
    model, task = loading.model(name_or_model, dtype, task, trust_remote_code)
    tokenizer = loading.tokenizer(tokenizer, model.name_or_path, trust_remote_code)
    described = manifest.describe(model, task, dtype, tokenizer, name_or_model)
    check = verification.quick_check(model, described) if verify else None
    register_transformers()
    trace = (decoder.trace if task == GENERATION else encoder.trace)(model, described)

    with staged_folder(folder, last=MANIFEST_FILE, outdated=outdated) as staging:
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
    return folder


def verify_pretrained(
    out_dir: str | os.PathLike[str],
    source: str | os.PathLike[str] | torch.nn.Module | None = None,
    *,
    device: object = None,
    max_length: int = DEFAULT_MAX_LENGTH,
    trust_remote_code: bool = False,
    progress: Callable[[str], None] | None = None,
) -> Report:
    """Compares an exported folder, with our kernels and without, to its source model.

    Args:
        source: as for `export_pretrained`. Defaults to the name that the folder was exported from.
        device: as for `onnx_ops.session`. The source runs on the CPU.
        max_length: caps the longest input, which is otherwise all that the model allows.
        progress: is told of each stage as it starts.
    """
    from te_softmax.huggingface import loading, verification

    folder, progress = Path(out_dir).expanduser(), progress or _silent
    saved, longest = Manifest.read(folder), whole("max_length", max_length, 1)
    if not verification.can_run(saved, device):
        raise ValueError(f"{folder} is bfloat16, which ONNX Runtime runs only on CUDA")
    if (source := saved.source if source is None else source) is None:
        raise ValueError(f"{folder} does not record its source model; name it with --source")
    progress("Running the source model")
    model, _ = loading.model(source, loading.dtype(saved.dtype), saved.task, trust_remote_code)
    found = model.config.model_type, model.config.num_hidden_layers, model.config.vocab_size
    if found != (saved.model_type, saved.layers, saved.vocab_size):
        raise ValueError(
            f"{folder} holds a {saved.model_type!r} of {saved.layers} layers and "
            f"{saved.vocab_size} tokens, and the source does not"
        )
    check = verification.Check(model, saved, longest)
    del model
    return check.run(folder, device, progress)
