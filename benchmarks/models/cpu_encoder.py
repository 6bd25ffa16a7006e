"""MiniLM in fp32 on the CPU, beside its stock exports, in microseconds."""

import functools
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime as ort
import torch
import transformers

import onnx_ops
import te_softmax
from harness.machine import cpu_name
from harness.report import Report
from harness.sessions import cpu_options
from harness.timing import wall_us

NAME, BATCH, WIDTH = "sentence-transformers/all-MiniLM-L6-v2", 32, 128
INPUTS = ["input_ids", "attention_mask", "token_type_ids"]


class Stock(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.model = transformers.AutoModel.from_pretrained(NAME)

    def forward(self, *inputs: torch.Tensor) -> Any:
        return self.model(**dict(zip(INPUTS, inputs, strict=True))).to_tuple()


def stock_export(path: Path, dynamo: bool) -> Path:
    axes = [{0: "batch", 1: "tokens"}] * len(INPUTS)
    torch.onnx.export(
        Stock().eval(),
        tuple(torch.tensor([[1, 1, 0], [1, 0, 0]]) for _ in INPUTS),
        path,
        dynamo=dynamo,
        verbose=False,
        input_names=INPUTS,
        dynamic_shapes=(tuple(axes),) if dynamo else None,
        dynamic_axes=None if dynamo else dict(zip(INPUTS, axes, strict=True)),
    )
    return path


def open_session(model: Path | bytes, fused: bool) -> ort.InferenceSession:
    return onnx_ops.session(model, device="cpu", fused=fused, options=cpu_options())


def main() -> None:
    report = Report(__doc__, cpu_name())
    with tempfile.TemporaryDirectory() as scratch:
        ours = te_softmax.export_pretrained(NAME, Path(scratch, "ours")) / "model.onnx"
        traced = stock_export(Path(scratch, "traced.onnx"), dynamo=False)
        sessions = {
            "ours": open_session(ours, True),
            "ours-no-library": open_session(ours, False),
            "stock-fused": open_session(onnx_ops.fuse(onnx.load(traced)).SerializeToString(), True),
            "stock-torchscript": open_session(traced, False),
            "stock-dynamo": open_session(
                stock_export(Path(scratch, "dynamo.onnx"), dynamo=True), False
            ),
        }
    tokens = np.random.default_rng(0).integers(1000, 30000, (BATCH, WIDTH))
    for case, lengths in (
        ("half padding", np.linspace(1, WIDTH, BATCH).round()),
        ("no padding", np.full(BATCH, WIDTH)),
    ):
        real = np.arange(WIDTH) < lengths[:, None]
        feeds = dict(zip(INPUTS, (tokens, real.astype(np.int64), 0 * tokens), strict=True))
        calls = {name: functools.partial(s.run, None, feeds) for name, s in sessions.items()}
        wanted = calls["stock-dynamo"]()[0][real]
        for name, call in calls.items():
            np.testing.assert_allclose(call()[0][real], wanted, atol=1e-3, err_msg=name)
        report.compare(
            {case: wall_us(calls, repeats=10)},
            [("ours", "stock-torchscript"), ("ours", "stock-dynamo")],
        )


if __name__ == "__main__":
    main()
