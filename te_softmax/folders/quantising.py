"""Quantises the weights of a folder that has passed its proof."""

from pathlib import Path
from typing import Any

import numpy as np
import torch

from onnx_ops.artifact.manifest import (
    CACHE_DTYPES,
    DATA_FILE,
    GENERATION,
    MODEL_FILE,
    WEIGHTS,
    Manifest,
)
from onnx_ops.artifact.staging import staged_folder
from onnx_ops.graph import files
from onnx_ops.graph.in_place import ModelFile
from onnx_ops.passes import quantise
from te_softmax.folders import proof, quality

_TOKENS = 48


def manifest_fields(weights: object, cache_dtype: object, dtype: torch.dtype) -> dict[str, Any]:
    """From an export's arguments, which it checks."""
    fields = {"weights": weights, "cache_dtype": cache_dtype}
    for (name, given), known in zip(fields.items(), (WEIGHTS, CACHE_DTYPES), strict=True):
        if given is not None and not (isinstance(given, str) and given in known):
            raise ValueError(f"{name} is {given!r}; expected {', '.join(map(repr, known))} or None")
        if given and dtype == torch.bfloat16:
            raise ValueError(f"{name}={given!r} needs a dtype of float32 or float16")
    return fields


def _observe(folder: Path, manifest: Manifest) -> dict[str, Any]:
    """Which inputs of a product are large hardly depends on the text, so random tokens serve."""
    count = min(_TOKENS, manifest.longest_unshifted)
    ids = np.random.default_rng(0).integers(manifest.vocab_size, size=(1, count))
    feeds: dict[str, Any] = quality.unpadded(ids)
    if manifest.task == GENERATION:
        feeds |= {"attention_mask": ids >= 0, "position_ids": np.arange(count)[None]}
        feeds["lengths"] = np.zeros(1, np.int64)
        feeds |= proof.empty_caches(manifest, 1, count)
    names: list[str] = []

    def change(model: Any) -> None:
        names.extend(value.name for value in model.graph.inputs)
        quantise.observe(model)

    run = proof.run_with(folder, change)
    return run({name: feeds[name] for name in names})


def quantise_weights(folder: Path, manifest: Manifest) -> None:
    assert manifest.weights is not None
    observed = _observe(folder, manifest)
    model = ModelFile(folder / MODEL_FILE).load()
    quantise.quantise(model, manifest.weights, manifest.vocab_size, observed)
    with staged_folder(folder, last=MODEL_FILE, outdated=[DATA_FILE]) as new:
        files.save(model, new / MODEL_FILE)  # which still reads the old files
