"""Writes a transformers model, its tokenizer and their manifest as a folder."""

import contextlib
import dataclasses
import os
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from onnx_ops.artifact.manifest import GENERATION, POOLING_FILE, Manifest
from onnx_ops.artifact.staging import require_folder
from onnx_ops.generation import checkpoint
from onnx_ops.graph import files
from te_softmax.folders import quantising, survey, writing
from te_softmax.folders import tokenizer as tokenizers
from te_softmax.folders.calls import RefusalError
from te_softmax.folders.proof import DecoderProof
from te_softmax.huggingface import (
    decoder,
    encoder,
    loading,
    manifest,
    sentences,
    tasks,
    verification,
)
from te_softmax.huggingface.encoder import EncoderProof


@contextlib.contextmanager
def _running() -> Iterator[None]:
    """A model that needs other inputs than text fails in its own way."""
    try:
        yield
    except RefusalError:
        raise
    except (ValueError, TypeError, AttributeError, IndexError, RuntimeError) as error:
        raise RefusalError(
            "it does not run on small batches of token ids "
            f"({type(error).__name__}: {error!s:.200})"
        ) from error


def _proof(model: Any, described: Manifest) -> tuple[DecoderProof | EncoderProof, Manifest]:
    """A decoder may give fewer logits than its config has tokens."""
    if described.task != GENERATION:
        return EncoderProof(model, described), described
    logits, positions = decoder.Logits(model), described.max_positions
    vocabulary = survey.vocabulary_of(logits, positions)
    described = dataclasses.replace(described, vocab_size=vocabulary)
    return DecoderProof(logits, vocabulary, positions), described


def _warn_of_other_inputs(config: Any) -> None:
    if parts := [name for name in ("vision_config", "audio_config") if getattr(config, name, None)]:
        warnings.warn(
            f"only the text model is exported, without the part that {parts[0]} describes",
            stacklevel=4,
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
    weights: str | None = None,
    cache_dtype: str | None = None,
) -> Path:
    dtype = loading.dtype(dtype_or_name)
    quantised = quantising.manifest_fields(weights, cache_dtype, dtype)
    require_folder(out_dir)  # before the download
    progress("Loading the model")
    model, task = loading.model(name_or_model, dtype, task, trust_remote_code)
    if cache_dtype and task != GENERATION:
        raise ValueError(f"cache_dtype is {cache_dtype!r}, but a model for {task} has no cache")
    name = base_name = model.name_or_path
    if isinstance(name_or_model, str | os.PathLike):
        name = os.path.expanduser(name_or_model)
    tokenizer = loading.tokenizer(tokenizer, name, trust_remote_code)
    if tokenizer is None and name != base_name:  # an adapter that brings none
        tokenizer = loading.tokenizer(None, base_name, trust_remote_code)
    described = manifest.describe(model, task, dtype, tokenizer, name_or_model)
    home = sentences.home(name, base_name)
    described, pooling = sentences.describe(home, model, tokenizer, described)
    described, tokenizer = dataclasses.replace(described, **quantised), tokenizers.plain(tokenizer)
    checkpoint.warn_of_the_rest(described)
    _warn_of_other_inputs(model.config)

    with writing.explained(f"a {model.config.model_type!r} model", tasks.ADVICE):
        with _running():
            proof, described = _proof(model, described)
        sample = (
            verification.sample_of(model, described, tokenizer) if described.is_quantised else None
        )
        quick = verification.quick_check(model, described) if verify else None
        with _running():
            kind = decoder if task == GENERATION else encoder
            trace, described = kind.prepare(model, described)

        def last(folder: Path) -> None:
            if quick is not None and not (report := quick.run(folder, None, progress)).ok:
                raise RuntimeError(
                    f"the export does not match the model, so nothing was written\n{report}"
                )

        checks = writing.Checks(proof.check, sample, last)
        with writing.folder(out_dir, described, tokenizer, checks, progress) as path:
            trace.write(path)
            if pooling is not None:
                files.save(pooling, path.with_name(POOLING_FILE))
            del model, trace
    return out_dir
