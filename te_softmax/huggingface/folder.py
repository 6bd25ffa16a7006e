"""Writes a transformers model, its tokenizer and their manifest as a folder."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from onnx_ops.folder import (
    GENERATION,
    MANIFEST_FILE,
    MODEL_FILE,
    SEQUENCE_CLASSIFICATION,
    TOKEN_CLASSIFICATION,
    TOKENIZER_FILE,
    Manifest,
)
from onnx_ops.staging import require_folder, staged_folder
from te_softmax.huggingface import attention, decoder, encoder, loading, verification

_DATA_FILE = f"{MODEL_FILE}.data"


def _source(given: object) -> str | None:
    if not isinstance(given, str | os.PathLike):
        return None
    name = os.path.expanduser(given)
    return str(Path(name).resolve()) if os.path.isdir(name) else name


def _chat_template(tokenizer: Any) -> str | None:
    template = getattr(tokenizer, "chat_template", None)
    return template.get("default") if isinstance(template, dict) else template


def _manifest(
    model: Any, task: str, dtype: torch.dtype, tokenizer: Any, source: str | None
) -> Manifest:
    config, heads = model.config, model.config.num_attention_heads
    tokens = model.generation_config if task == GENERATION else config
    eos = getattr(tokens, "eos_token_id", None)
    # RoBERTa's positions start after its padding token's number.
    unused_positions = config.pad_token_id + 1 if config.model_type == "roberta" else 0
    words = model.get_output_embeddings() if task == GENERATION else model.get_input_embeddings()
    is_labelled = task in (SEQUENCE_CLASSIFICATION, TOKEN_CLASSIFICATION)
    special = getattr(tokenizer, "special_tokens_map", {})
    return Manifest(
        model_type=config.model_type,
        dtype=str(dtype).removeprefix("torch."),
        layers=config.num_hidden_layers,
        kv_heads=getattr(config, "num_key_value_heads", None) or heads,
        head_size=getattr(config, "head_dim", None) or config.hidden_size // heads,
        max_positions=config.max_position_embeddings - unused_positions,
        vocab_size=words.weight.shape[0],
        bos_token_id=getattr(tokens, "bos_token_id", None),
        eos_token_ids=[] if eos is None else [eos] if isinstance(eos, int) else list(eos),
        has_tokenizer=tokenizer is not None,
        task=task,
        source=source,
        labels=[config.id2label[i] for i in range(config.num_labels)] if is_labelled else [],
        special_tokens={name: text for name, text in special.items() if isinstance(text, str)},
        chat_template=_chat_template(tokenizer),
    )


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
    was_exported = (out_dir / MANIFEST_FILE).is_file()
    progress("Loading the model")
    model, task = loading.model(name_or_model, dtype, task, trust_remote_code)
    tokenizer = loading.tokenizer(tokenizer, model.name_or_path, trust_remote_code)
    manifest = _manifest(model, task, dtype, tokenizer, _source(name_or_model))
    check = verification.quick_check(model, manifest) if verify else None
    attention.register()
    trace = decoder.trace(model, manifest) if task == GENERATION else encoder.trace(model, task)

    with staged_folder(out_dir, last=MANIFEST_FILE) as staging:
        progress("Writing the graph")
        trace.write(staging / MODEL_FILE)
        if tokenizer is not None:
            loading.backend(tokenizer).save(str(staging / TOKENIZER_FILE))
        manifest.write(staging)
        del model, trace
        has_data = (staging / _DATA_FILE).exists()
        if check is not None and not (report := check.run(staging, None, progress)).ok:
            raise RuntimeError(
                f"the export does not match the model, so nothing was written\n{report}"
            )
    if was_exported and not has_data:
        (out_dir / _DATA_FILE).unlink(missing_ok=True)
    return out_dir
