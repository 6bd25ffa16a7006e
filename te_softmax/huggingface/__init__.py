"""transformers models. That package is slow to import, so it is imported on first use."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from te_softmax.exporting.verification import Report
from te_softmax.folders import folder_path, silent

DEFAULT_MAX_LENGTH = 8192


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
    weights: str | None = None,
    cache_dtype: str | None = None,
    progress: Callable[[str], None] | None = None,
) -> Path:
    """Writes a model as a folder for ONNX Runtime, and returns the folder.

    A decoder's is for `onnx_ops.Generator`, and an encoder's for `onnx_ops.Encoder`. Any model is
    taken whose graph gives its eager results on a few sequences. Otherwise nothing is written.

    Args:
        name_or_model: a name on the Hugging Face Hub, a checkpoint folder, or a loaded model,
            which is left as it is. A PEFT adapter is merged.
        dtype: float32 unless given; float16, or bfloat16 for CUDA only.
        tokenizer: a tokenizer or its name. Defaults to the one saved with the model, if any.
        task: an encoder's head, such as "features". Defaults to the checkpoint's own.
        verify: also compare it in its own type, on any GPU, and without our library.
        weights: "int8" or "int4" stores the matrices in so many bits.
        cache_dtype: "int8" has a `Generator` keep keys and values in 8 bits.
        progress: is told of each stage as it starts.
    """
    from te_softmax.huggingface.folder import export_folder

    folder, progress = folder_path(out_dir), progress or silent
    return export_folder(
        name_or_model,
        folder,
        dtype,
        tokenizer,
        trust_remote_code,
        task,
        verify,
        progress,
        weights,
        cache_dtype,
    )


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
    from te_softmax.huggingface.verification import verify_folder

    folder, progress = Path(out_dir).expanduser(), progress or silent
    return verify_folder(folder, source, device, max_length, trust_remote_code, progress)
