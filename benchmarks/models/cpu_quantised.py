"""SmolLM2-135M and MiniLM on the CPU, in float32 and quantised: time, size and quality."""

import functools
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

import onnx_ops
import te_softmax
from harness.machine import cpu_name
from harness.report import Report
from harness.sessions import cpu_options
from harness.timing import wall_us
from te_softmax.folders.passages import PASSAGES

DECODER, ENCODER = "HuggingFaceTB/SmolLM2-135M-Instruct", "sentence-transformers/all-MiniLM-L6-v2"
WEIGHTS: dict[str, dict[str, Any]] = {
    "float32": {},
    "int8": {"weights": "int8"},
    "int4": {"weights": "int4"},
}
CACHES: dict[str, dict[str, Any]] = {"int8-cache": {"cache_dtype": "int8"}}
SHORT, LONG, ANSWER = 16, 1000, 32


def exported(name: str, kinds: dict[str, dict[str, Any]], scratch: Path) -> dict[str, Path]:
    """Each is verified."""
    return {
        kind: te_softmax.export_pretrained(name, scratch / kind, verify=True, **options)
        for kind, options in kinds.items()
    }


def megabytes(folders: dict[str, Path]) -> dict[str, float]:
    return {kind: (f / "model.onnx").stat().st_size / 1e6 for kind, f in folders.items()}


def generate(generator: onnx_ops.Generator, length: int, count: int) -> None:
    (result,) = generator.generate([range(1000, 1000 + length)], max_new_tokens=count)
    assert len(result.token_ids) == count


def decoder(report: Report, scratch: Path) -> None:
    folders = exported(DECODER, WEIGHTS | CACHES, scratch)
    generators = {
        kind: onnx_ops.Generator(folder, device="cpu", options=cpu_options(), reuse_prefixes=False)
        for kind, folder in folders.items()
    }
    for case, length, count in (
        (f"microseconds for {ANSWER} tokens after {SHORT}", SHORT, ANSWER),
        (f"microseconds for a prompt of {LONG}", LONG, 1),
    ):
        calls = {k: functools.partial(generate, g, length, count) for k, g in generators.items()}
        report.compare({case: wall_us(calls, 5)}, [(kind, "float32") for kind in list(calls)[1:]])
    report.add("megabytes of the decoder", megabytes(folders))
    found = {kind: g.manifest.quality for kind, g in generators.items() if g.manifest.quality}
    report.add("KL divergence, in thousandths", {k: 1e3 * q.distance for k, q in found.items()})
    report.add(
        "percent of equal top tokens", {k: 100 * (q.equal_top or 0) for k, q in found.items()}
    )


def encoder(report: Report, scratch: Path) -> None:
    folders = exported(ENCODER, WEIGHTS, scratch)
    texts = [text for passage in PASSAGES for text in (*passage, " ".join(passage))]
    calls = {
        kind: functools.partial(
            onnx_ops.Encoder(f, device="cpu", options=cpu_options()).embed, texts
        )
        for kind, f in folders.items()
    }
    times = {f"microseconds for {len(texts)} texts": wall_us(calls, 20)}
    report.compare(times, [(kind, "float32") for kind in list(calls)[1:]])
    report.add("megabytes of the encoder", megabytes(folders))
    wanted = calls.pop("float32")()  # the vectors have a length of 1
    gaps = {kind: 1 - float(np.sum(call() * wanted, 1).min()) for kind, call in calls.items()}
    report.add("1 less the least cosine, in thousandths", {k: 1e3 * n for k, n in gaps.items()})


def main() -> None:
    report = Report(__doc__, cpu_name(), "value")
    for part in (decoder, encoder):
        with tempfile.TemporaryDirectory() as scratch:
            part(report, Path(scratch))


if __name__ == "__main__":
    main()
