"""Writes a folder's files, and keeps them only if they pass their check."""

import contextlib
import gc
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from onnx_ops.artifact.manifest import (
    DATA_FILE,
    MANIFEST_FILE,
    MODEL_FILE,
    POOLING_FILE,
    TOKENIZER_FILE,
    Manifest,
)
from onnx_ops.artifact.staging import staged_folder
from te_softmax.folders import tokenizer as tokenizers
from te_softmax.folders.calls import RefusalError


@contextlib.contextmanager
def explained(name: str, advice: str) -> Iterator[None]:
    try:
        yield
    except RefusalError as error:
        raise ValueError(f"cannot export {name}: {error}. {advice}") from error.__cause__
    except torch.onnx.OnnxExporterError as error:
        reason = " ".join(str(error).split())
        raise ValueError(f"cannot export {name}: torch's exporter says: {reason:.300}") from error


@contextlib.contextmanager
def folder(
    out_dir: Path,
    manifest: Manifest,
    tokenizer: Any,
    check: Callable[[Path, Manifest], None],
    progress: Callable[[str], None],
) -> Iterator[Path]:
    """Gives the path for the graph. Let go of the model there, since the check loads it anew."""
    outdated = [DATA_FILE, POOLING_FILE] if (out_dir / MANIFEST_FILE).is_file() else []
    with staged_folder(out_dir, last=MANIFEST_FILE, outdated=outdated) as staging:
        progress("Writing the graph")
        yield staging / MODEL_FILE
        if tokenizer is not None:
            tokenizers.save(tokenizer, staging / TOKENIZER_FILE)
        manifest.write(staging)
        if (staging / MODEL_FILE).stat().st_size > 2**26 or (staging / DATA_FILE).exists():
            gc.collect()  # modules refer to themselves
        progress("Comparing it to the model")
        check(staging, manifest)
