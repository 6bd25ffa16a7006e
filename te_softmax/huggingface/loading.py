"""Loads and checks what `export_pretrained` is given."""

import os
from typing import Any

import tokenizers
import torch
import transformers

from onnx_ops.folder import DTYPE_NAMES

SUPPORTED_MODEL_TYPES = ("gpt2",)


def dtype(given: torch.dtype | str | None) -> torch.dtype:
    name = "float32" if given is None else str(given).removeprefix("torch.")
    if name not in DTYPE_NAMES:
        raise ValueError(f"dtype is {given!r}; expected float32, float16 or bfloat16")
    chosen: torch.dtype = getattr(torch, DTYPE_NAMES[name])
    return chosen


def check_supported(config: Any) -> None:
    if config.model_type not in SUPPORTED_MODEL_TYPES:
        raise ValueError(
            f"the model's type is {config.model_type!r}, and export_pretrained takes the GPT-2 "
            "family; "
            "load it with attn_implementation='te_softmax' and use te_softmax.export"
        )


def model(name: str, dtype: torch.dtype, trust_remote_code: bool) -> Any:
    config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=trust_remote_code)
    check_supported(config)
    loaded, report = transformers.AutoModelForCausalLM.from_pretrained(
        name, dtype=dtype, trust_remote_code=trust_remote_code, output_loading_info=True
    )
    if report["missing_keys"]:
        raise ValueError(
            f"{name} lacks the weights {sorted(report['missing_keys'])[:3]}, which would be "
            "random; "
            "export a causal language model's checkpoint"
        )
    return loaded


def tokenizer(given: Any, model_name: str, trust_remote_code: bool) -> tokenizers.Tokenizer | None:
    """None only if none was given and the model has none."""
    if given is None and not model_name:
        return None
    if given is None or isinstance(given, str | os.PathLike):
        try:
            loaded = transformers.AutoTokenizer.from_pretrained(
                given or model_name, trust_remote_code=trust_remote_code
            )
        except (OSError, ValueError):
            if given is None and os.path.isdir(model_name):
                return None
            raise
        # For a folder without tokenizer files, transformers makes one of special tokens alone.
        if len(loaded) <= len(loaded.all_special_ids):
            if given is None:
                return None
            raise ValueError(f"{given} holds no tokenizer")
        given = loaded
    backend = getattr(given, "backend_tokenizer", given)
    if not isinstance(backend, tokenizers.Tokenizer):
        raise TypeError(
            f"tokenizer is a {type(given).__name__}; expected one backed by the tokenizers library"
        )
    return backend
