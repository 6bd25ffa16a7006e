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
from te_softmax.folders import tokenizer as tokenizer_files

_WITHOUT_A_LIMIT = 32768  # the context of a model that states none, such as one with ALiBi


def _source(given: object) -> str | None:
    if not isinstance(given, str | os.PathLike):
        return None
    name = os.path.expanduser(given)
    return str(Path(name).resolve()) if os.path.isdir(name) else name


def unnumbered_token(model: Any) -> int | None:
    """RoBERTa's positions start after its padding token's id, and that token takes none."""
    embeddings = getattr(model.base_model, "embeddings", None)
    return getattr(getattr(embeddings, "position_embeddings", None), "padding_idx", None)


def _max_positions(model: Any, config: Any) -> int:
    given = (getattr(config, name, None) for name in ("max_position_embeddings", "max_seq_len"))
    positions = next((n for n in given if n and n > 0), _WITHOUT_A_LIMIT)
    if (unnumbered := unnumbered_token(model)) is not None:
        return positions - unnumbered - 1
    # Rotary scaling stretches the context of training, and a config need not say so twice.
    rope = getattr(config, "rope_parameters", None) or {}
    if not any(hasattr(layer, "inv_freq") for layer in model.modules()):
        rope = {}  # it has a table of positions, whatever else the config holds
    factor = 1 if rope.get("rope_type", "default") == "default" else rope.get("factor") or 1
    return max(positions, int(factor * (rope.get("original_max_position_embeddings") or positions)))


def _short_context(config: Any) -> int | None:
    rope = getattr(config, "rope_parameters", None) or {}
    return rope["original_max_position_embeddings"] if rope.get("rope_type") == "longrope" else None


def _generation_config(model: Any) -> dict[str, Any]:
    config = checkpoint.relevant(model.generation_config.to_dict())
    return json.loads(json.dumps(config, default=repr, skipkeys=True))


def describe(model: Any, task: str, dtype: torch.dtype, tokenizer: Any, source: object) -> Manifest:
    """The sizes of the layers are filled in later, from the attention calls."""
    config = model.config.get_text_config()
    tokens = model.generation_config if task == GENERATION else config
    eos = getattr(tokens, "eos_token_id", None)
    is_labelled = task in (SEQUENCE_CLASSIFICATION, TOKEN_CLASSIFICATION)
    max_positions = _max_positions(model, config)
    vocabulary = getattr(config, "vocab_size", None)
    if not vocabulary:
        raise ValueError(
            f"cannot export a {model.config.model_type!r} model: it has no vocabulary of tokens. "
            "Export it with te_softmax.export"
        )
    pad = getattr(config, "pad_token_id", None)
    return Manifest(
        model_type=model.config.model_type,
        dtype=str(dtype).removeprefix("torch."),
        layers=1,
        kv_heads=1,
        head_size=1,
        max_positions=max_positions,
        vocab_size=vocabulary,
        bos_token_id=getattr(tokens, "bos_token_id", None),
        eos_token_ids=[] if eos is None else [eos] if isinstance(eos, int) else list(eos),
        has_tokenizer=tokenizer is not None,
        task=task,
        source=_source(source),
        labels=[model.config.id2label[i] for i in range(model.config.num_labels)]
        if is_labelled
        else [],
        generation_config=_generation_config(model) if task == GENERATION else None,
        short_context=_short_context(config),
        pad_token_id=pad if type(pad) is int and 0 <= pad < vocabulary else None,
        **tokenizer_files.settings(tokenizer, max_positions),
    )
