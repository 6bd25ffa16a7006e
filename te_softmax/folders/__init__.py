"""Exported folders, for any model: one mechanism serves a user's own and transformers' models.

A transformer treats every token alone, except in attention. So the model's whole `forward` is
traced, and its attention calls are intercepted and given caches. Nothing is written until the graph
has given the unchanged model's results.
"""

import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch


def silent(stage: str) -> None:
    pass


def folder_path(out_dir: str | os.PathLike[str]) -> Path:
    if out_dir == "":
        raise ValueError("out_dir is empty; give the folder to export into")
    return Path(out_dir).expanduser()


def export_decoder(
    model: torch.nn.Module,
    out_dir: str | os.PathLike[str],
    *,
    max_positions: int,
    tokenizer: Any = None,
    eos_token_ids: Iterable[int] = (),
    dtype: torch.dtype | str | None = None,
    weights: str | None = None,
    cache_dtype: str | None = None,
    progress: Callable[[str], None] | None = None,
) -> Path:
    """Writes a language model of your own as a folder for `onnx_ops.Generator`, and returns it.

    Args:
        model: its `forward(input_ids, position_ids)` gives logits `[batch, tokens, vocabulary]`,
            and attends causally through PyTorch's SDPA, `nn.MultiheadAttention` or
            `te_softmax.attention`. It needs no cache of its own, and is left as it is.
        max_positions: the longest sequence. The model is run once at that length.
        tokenizer: a `tokenizers.Tokenizer`, a tokenizer of transformers, or the name of one.
        eos_token_ids: the tokens that end generation.
        dtype: float32 unless given; float16, or bfloat16 for CUDA only.
        weights: "int8" or "int4" stores the matrices in so many bits.
        cache_dtype: "int8" has a `Generator` keep keys and values in 8 bits.
        progress: is told of each stage as it starts.
    """
    from te_softmax.folders import own_decoder, quantising
    from te_softmax.folders.weights import dtype as dtype_of

    folder, dtype = folder_path(out_dir), dtype_of(dtype)
    quantised = quantising.manifest_fields(weights, cache_dtype, dtype)
    own_decoder.export(
        model, folder, max_positions, tokenizer, eos_token_ids, dtype, quantised, progress or silent
    )
    return folder
