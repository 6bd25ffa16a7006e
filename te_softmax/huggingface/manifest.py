"""What an exported folder's manifest says of a transformers model."""

import json
import os
from pathlib import Path
from typing import Any

import torch

from onnx_ops.artifact.manifest import (
    GENERATION,
    SEQUENCE_CLASSIFICATION,
    TOKEN_CLASSIFICATION,
    Manifest,
)
from onnx_ops.generation import checkpoint
from te_softmax.huggingface import loading
from te_softmax.huggingface import tokenizer as tokenizer_files


def _source(given: object) -> str | None:
    if not isinstance(given, str | os.PathLike):
        return None
    name = os.path.expanduser(given)
    return str(Path(name).resolve()) if os.path.isdir(name) else name


def _max_positions(config: Any) -> int:
    if config.model_type == "roberta":  # whose positions start after its padding token's number
        return config.max_position_embeddings - config.pad_token_id - 1
    # Rotary scaling stretches the context of training, and a config need not say so twice.
    rope = getattr(config, "rope_parameters", None) or {}
    if config.model_type == "gpt2" or config.model_type in loading.ENCODERS:
        rope = {}  # they have a table of positions, whatever else the config holds
    factor = 1 if rope.get("rope_type", "default") == "default" else rope.get("factor") or 1
    trained = rope.get("original_max_position_embeddings") or config.max_position_embeddings
    return max(config.max_position_embeddings, int(factor * trained))


def _generation_config(model: Any) -> dict[str, Any]:
    config = checkpoint.relevant(model.generation_config.to_dict())
    return json.loads(json.dumps(config, default=repr, skipkeys=True))


def describe(model: Any, task: str, dtype: torch.dtype, tokenizer: Any, source: object) -> Manifest:
    config, heads = model.config, model.config.num_attention_heads
    tokens = model.generation_config if task == GENERATION else config
    eos = getattr(tokens, "eos_token_id", None)
    words = model.get_output_embeddings() if task == GENERATION else model.get_input_embeddings()
    is_labelled = task in (SEQUENCE_CLASSIFICATION, TOKEN_CLASSIFICATION)
    max_positions = _max_positions(config)
    return Manifest(
        model_type=config.model_type,
        dtype=str(dtype).removeprefix("torch."),
        layers=config.num_hidden_layers,
        kv_heads=getattr(config, "num_key_value_heads", None) or heads,
        head_size=getattr(config, "head_dim", None) or config.hidden_size // heads,
        max_positions=max_positions,
        vocab_size=words.weight.shape[0],
        bos_token_id=getattr(tokens, "bos_token_id", None),
        eos_token_ids=[] if eos is None else [eos] if isinstance(eos, int) else list(eos),
        has_tokenizer=tokenizer is not None,
        task=task,
        source=_source(source),
        labels=[config.id2label[i] for i in range(config.num_labels)] if is_labelled else [],
        generation_config=_generation_config(model) if task == GENERATION else None,
        **tokenizer_files.settings(tokenizer, max_positions),
    )
