"""transformers models. That package is slow to import, so it is imported on first use."""

import os
from pathlib import Path
from typing import Any

import torch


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
) -> Path:
    """Writes a GPT-2 family model as a folder for `onnx_ops.Generator`, and returns the folder.

    Args:
        name_or_model: a name on the Hugging Face Hub, a checkpoint folder, or a loaded model,
            which is left as it is.
        dtype: float32 unless given; float16, or bfloat16 for CUDA only.
        tokenizer: a tokenizer or its name. Defaults to the one saved with the model, if any.
    """
    from te_softmax.huggingface import decoder

    return decoder.export_folder(name_or_model, Path(out_dir), dtype, tokenizer, trust_remote_code)
