"""Writes a folder's files, and keeps them only if they pass their checks."""

import contextlib
import dataclasses
import gc
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from tokenizers import Tokenizer

from onnx_ops.artifact.manifest import (
    DATA_FILE,
    MANIFEST_FILE,
    MODEL_FILE,
    POOLING_FILE,
    TOKENIZER_FILE,
    Manifest,
)
from onnx_ops.artifact.staging import staged_folder
from te_softmax.folders import quantising
from te_softmax.folders.calls import RefusalError
from te_softmax.folders.quality import Sample


@dataclasses.dataclass(frozen=True)
class Checks:
    """In their order. Each holds the source's results, and not the source."""

    proof: Callable[[Path, Manifest], None]  # before anything is quantised
    sample: Sample | None  # if anything is
    last: Callable[[Path], None] = lambda _: None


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
    tokenizer: Tokenizer | None,
    checks: Checks,
    progress: Callable[[str], None],
) -> Iterator[Path]:
    """Gives the path for the graph. Let go of the model there, since the checks load it anew."""
    outdated = [DATA_FILE, POOLING_FILE] if (out_dir / MANIFEST_FILE).is_file() else []
    with staged_folder(out_dir, last=MANIFEST_FILE, outdated=outdated) as staging:
        progress("Writing the graph")
        yield staging / MODEL_FILE
        if tokenizer is not None:
            tokenizer.save(str(staging / TOKENIZER_FILE))
        manifest.write(staging)
        if (staging / MODEL_FILE).stat().st_size > 2**26 or (staging / DATA_FILE).exists():
            gc.collect()  # modules refer to themselves
        progress("Comparing it to the model")
        checks.proof(staging, manifest)
        if manifest.weights:
            progress(f"Quantising the weights to {manifest.weights}")
            quantising.quantise_weights(staging, manifest)
        if checks.sample is not None:
            quality = checks.sample.measure(staging, "cpu")
            dataclasses.replace(manifest, quality=quality).write(staging)
            size = sum(path.stat().st_size for path in staging.glob(f"{MODEL_FILE}*"))
            progress(f"The model takes {size / 1e6:,.1f} MB. {quality}")
            if quality.distance > quality.useless_distance:
                warnings.warn(f"quantising has ruined this model. {quality}", stacklevel=1)
        checks.last(staging)
