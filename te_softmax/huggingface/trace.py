"""Writes a module as the graph of an exported folder."""

import tempfile
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx_ir as ir
import torch

from onnx_ops import passes
from onnx_ops.graph import files
from te_softmax._runtime import private
from te_softmax.exporting import export

_OPSET = 20  # the first with Gelu


@dataclass
class Trace:
    module: torch.nn.Module
    inputs: dict[str, torch.Tensor]
    outputs: list[str]
    axes: dict[str, dict[int, str]]
    add_input_checks: Callable[[ir.Model], None] = lambda _: None

    def write(self, path: Path) -> None:
        # Over 2 GB the exporter writes a file for each weight, so it gets a folder of its own.
        with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
            self._export(Path(scratch, path.name))
            model = files.load(Path(scratch, path.name))
            passes.tidy(model)
            self.add_input_checks(model)  # afterwards, since tidying takes the shapes on trust
            files.save(model, path)

    def _export(self, path: Path) -> None:
        with torch.no_grad(), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            export(
                self.module.eval(),
                tuple(self.inputs.values()),
                path,
                opset_version=_OPSET,
                input_names=list(self.inputs),
                output_names=self.outputs,
                **self._exporter(),
            )

    def _exporter(self) -> dict[str, Any]:
        if private.HAS_TORCHSCRIPT_EXPORTER:  # which is some ten times as fast
            return {"dynamo": False, "dynamic_axes": self.axes}
        # The module's `forward` must take the inputs as `*tensors`.
        shapes = (tuple(self.axes[name] for name in self.inputs),)
        return {"dynamo": True, "dynamic_shapes": shapes, "verbose": False}
