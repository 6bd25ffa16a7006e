"""Runs a written graph beside the unchanged model, at other sizes than the traced ones.

It runs on the CPU in float32, whatever the folder's type, so that rounding hides no fault.
"""

from collections.abc import Callable
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
import onnxruntime as ort
import torch
from torch import Tensor

from onnx_ops.artifact.manifest import MODEL_FILE, Manifest
from onnx_ops.graph.in_place import ModelFile
from onnx_ops.passes import paging, widening
from onnx_ops.runtime import sessions
from onnx_ops.runtime.devices import Device
from te_softmax.exporting.verification import largest_error
from te_softmax.folders.calls import RefusalError
from te_softmax.folders.weights import InFloat32

# As a share of the results' range. In half precision the graph's constants are rounded.
_TOLERANCES = {"float32": 1e-3, "float16": 1e-2, "bfloat16": 5e-2}
_PAGE_SIZE = 32  # which holds any of the sequences


def run_with(folder: Path, change: Callable[[ir.Model], Any] | None = None) -> Callable[..., Any]:
    """Opens the graph, and gives a function from its inputs to its outputs, both by name."""
    file = ModelFile(folder / MODEL_FILE)
    model, options = file.load(), ort.SessionOptions()
    if change is not None:
        change(model)
    widening.widen(model)
    # Either would copy the weights.
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.add_session_config_entry("session.disable_prepacking", "1")
    # In the graph's order, one weight is widened at a time. By default all would be, at the start.
    options.execution_order = ort.ExecutionOrder.PRIORITY_BASED
    options.log_severity_level, options.enable_cpu_mem_arena = 4, False

    def explained(action: Callable[[], Any]) -> Any:
        try:
            return action()
        except Exception as error:  # ONNX Runtime's exceptions share no base class
            raise RefusalError(
                "its graph fails in ONNX Runtime. Its code may fix a size of the example, or use "
                f"an operator that has no kernel there: {error!s:.300}"
            ) from error

    session = explained(
        lambda: sessions.open_model(model, file.path, Device("cpu"), fused=True, options=options)
    )
    names = [output.name for output in session.get_outputs()]
    return lambda feeds: dict(zip(names, explained(lambda: session.run(None, feeds)), strict=True))


def empty_caches(manifest: Manifest, rows: int, slots: int) -> dict[str, Any]:
    """For a graph that `run_with` has opened."""
    shapes = manifest.cache_shapes("past").items()
    return {name: np.zeros((rows, heads, slots, n), np.float32) for name, (heads, n) in shapes}


def require_match(what: str, actual: Any, wanted: Tensor, manifest: Manifest) -> None:
    finite = wanted[wanted.isfinite()]
    scale = float(finite.max() - finite.min() + 0.1 * finite.abs().max()) if len(finite) else 0.0
    error, allowed = largest_error(torch.from_numpy(actual), wanted), _TOLERANCES[manifest.dtype]
    if error > allowed * scale:
        raise RefusalError(
            f"its graph does not match the model: {what} differ by {error:.2g}, where "
            f"{allowed * scale:.2g} is allowed. It may mix tokens outside attention, use one "
            "row's positions for all, or branch on the size or the values of its input, of which "
            "an export keeps one case"
        )


class DecoderProof:
    """Three sequences together, in three steps. The first is padded, and one ends the context."""

    @torch.no_grad()
    def __init__(self, model: torch.nn.Module, vocabulary: int, max_positions: int) -> None:
        random = torch.Generator().manual_seed(0)
        lengths = torch.tensor([6, 11, 19]).clamp(max=max_positions)
        width = int(lengths.max())
        self._ends = sorted({end for end in (width - 4, width - 1, width) if end > 0})
        self._real = torch.arange(width) >= width - lengths[:, None]
        self._ids = torch.randint(vocabulary, self._real.shape, generator=random)
        self._positions = (self._real.cumsum(1) - 1).clamp(min=0)
        self._positions[1] += max_positions - lengths[1]
        self._wanted = torch.zeros(3, len(self._ends), vocabulary)
        for row, real in enumerate(self._real):
            with InFloat32():
                logits = model(self._ids[row, real][None], self._positions[row, real][None])[0]
            self._wanted[row] = logits[torch.tensor(self._ends) - 1 - width]

    def check(self, folder: Path, manifest: Manifest) -> None:
        positions = self._positions + manifest.position_shift(self._positions[:, -1:] + 1)
        for what, steps in (("padded", self._padded), ("packed", self._packed)):
            logits = np.stack(list(steps(folder, manifest, positions)), 1)
            require_match(f"the logits of {what} steps", logits, self._wanted, manifest)

    def _padded(self, folder: Path, manifest: Manifest, positions: Tensor) -> Any:
        run, caches = run_with(folder), empty_caches(manifest, 3, self._real.shape[1])
        for begin, end in pairwise([0, *self._ends]):
            feeds = {
                "input_ids": self._ids[:, begin:end],
                "position_ids": positions[:, begin:end],
                "attention_mask": self._real,
                "lengths": torch.full((3,), begin),
            }
            yield _step(run, feeds, caches)

    def _packed(self, folder: Path, manifest: Manifest, positions: Tensor) -> Any:
        windows: paging.Windows = {}

        def page(model: ir.Model) -> None:
            try:
                windows.update(paging.page(model, manifest.max_positions, fused=True))
            except paging.NotPageableError as error:
                raise RefusalError(f"its graph cannot run on pages: {error}") from error

        run, caches = run_with(folder, page), empty_caches(manifest, 3, _PAGE_SIZE)
        table = torch.arange(3, dtype=torch.int32)[:, None]
        for begin, end in pairwise([0, *self._ends]):
            real = self._real[:, begin:end]
            ends = real.sum(1).cumsum(0).int()
            feeds = {
                "input_ids": self._ids[:, begin:end][real][None],
                "position_ids": positions[:, begin:end][real][None],
                "lengths": self._real[:, :begin].sum(1),
                paging.OFFSETS: torch.cat([ends.new_zeros(1), ends]),
                paging.LAST_TOKENS: ends - 1,
                **dict.fromkeys(map(paging.table_name, range(len(windows))), table),
            }
            yield _step(run, feeds, caches)


def _step(run: Callable[..., Any], feeds: dict[str, Tensor], caches: dict[str, Any]) -> Any:
    results = run({name: t.contiguous().numpy() for name, t in feeds.items()} | caches)
    caches |= {name: results[name.replace("past", "present")] for name in caches}
    return results["logits"]
