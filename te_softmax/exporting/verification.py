"""Compares an exported file, with our kernels and without, to the model that it came from."""

import functools
import math
import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir
import onnxruntime as ort
import torch
from torch import Tensor

import onnx_ops
from onnx_ops.artifact.manifest import Quality
from onnx_ops.ops import functions
from te_softmax._runtime.binding import bind
from te_softmax._runtime.private import tree_leaves, tree_map_only

PATHS = {"standard": False, "fused": True}
# The error allowed, as a share of the largest value.
TOLERANCES = {torch.float64: 1e-4, torch.float32: 1e-4, torch.float16: 2**-7, torch.bfloat16: 2**-4}
_NOTHING_FUSED = "The file has no fused node, so te_softmax's kernels were not used on either path."
_QUANTISED = "Where the folder is quantised, the fused path is compared to its standard operators."


@dataclass(frozen=True)
class Row:
    """One output of one case on one path. `tokens` is how many argmaxes agree, and of how many."""

    case: str
    output: str
    path: str
    error: float
    allowed: float
    tokens: tuple[int, int] | None = None
    failure: str | None = None  # why the path did not run

    @property
    def ok(self) -> bool:
        return self.error <= self.allowed


@dataclass(frozen=True)
class Report:
    """True if every row is. Printing it gives a table."""

    rows: list[Row]
    fused_nodes: int | None = None  # how many of our nodes the file has, if they were counted
    quality: Quality | None = None  # of a quantised folder

    @property
    def ok(self) -> bool:
        return all(row.ok for row in self.rows)

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        table = [("case", "output", "path", "error", "allowed", "tokens", "")]
        for row in self.rows:
            tokens = "-" if row.tokens is None else "{}/{}".format(*row.tokens)
            verdict = "ok" if row.ok else f"FAILED: {row.failure}" if row.failure else "MISMATCH"
            numbers = (f"{row.error:.1e}", f"{row.allowed:.1e}")
            table.append((row.case, row.output, row.path, *numbers, tokens, verdict))
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        lines = ["  ".join(map(str.ljust, cells, widths)).rstrip() for cells in table]
        wrong = sum(not row.ok for row in self.rows)
        summary = (
            f"{wrong} of {len(self.rows)} differ from" if wrong else f"All {len(self.rows)} match"
        )
        if self.quality is None:
            lines.append(f"{summary} the source model.")
        else:
            lines += [
                f"{len(self.rows) - wrong} of {len(self.rows)} pass. {_QUANTISED}",
                str(self.quality),
            ]
        if self.fused_nodes == 0:
            lines.append(_NOTHING_FUSED)
        return "\n".join(lines)


def largest_error(actual: Tensor, wanted: Tensor) -> float:
    """Infinite if the shapes differ, or a value that is not finite has no twin."""
    if actual.shape != wanted.shape:
        return math.inf
    actual, wanted = actual.cpu().double(), wanted.cpu().double()
    same = (actual == wanted) | (actual.isnan() & wanted.isnan())
    errors = torch.where(same, 0, (actual - wanted).abs()).nan_to_num(math.inf, math.inf)
    return float(errors.max()) if errors.numel() else 0.0


def largest_value(t: Tensor) -> float:
    return float(t.double().nan_to_num(0, 0, 0).abs().max()) if t.numel() else 0.0


def compare(
    case: str,
    path: str,
    run: Callable[[], Mapping[str, Tensor]],
    wanted: Mapping[str, Tensor],
    allowed: Mapping[str, float],
) -> list[Row]:
    try:
        actual = run()
    except Exception as error:  # ONNX Runtime's exceptions share no base class
        return [Row(case, "-", path, math.inf, 0.0, failure=" ".join(str(error).split()))]
    rows = []
    for name, right in wanted.items():
        ours, tokens = actual[name].cpu(), None
        if name == "logits" and ours.shape == right.shape and ours.numel():
            agree = ours.argmax(-1) == right.cpu().argmax(-1)
            tokens = int(agree.sum()), agree.numel()
        rows.append(Row(case, name, path, largest_error(ours, right), allowed[name], tokens))
    return rows


def _run_bound(
    session: ort.InferenceSession, inputs: Mapping[str, Tensor], like: Mapping[str, Tensor]
) -> dict[str, Tensor]:
    outputs = {name: t.new_zeros(t.shape) for name, t in like.items()}
    inputs = {name: t.clone(memory_format=torch.contiguous_format) for name, t in inputs.items()}
    binding = bind(session, inputs, outputs)
    session.run_with_iobinding(binding)
    binding.synchronize_outputs()
    return outputs


def _named(kind: str, arguments: Sequence[ort.NodeArg], values: object) -> dict[str, Tensor]:
    names = [argument.name for argument in arguments]
    if isinstance(values, Mapping) and all(torch.is_tensor(values.get(name)) for name in names):
        return {name: values[name] for name in names}
    tensors = [t for t in tree_leaves(values) if isinstance(t, Tensor)]
    if len(tensors) != len(names):
        raise ValueError(
            f"the file has the {kind} {names}, and the model has {len(tensors)} tensors there; "
            "where they do not pair up in order, use a dict with the file's names"
        )
    return dict(zip(names, tensors, strict=True))


def _examples(inputs: object) -> list[Any]:
    several = isinstance(inputs, list) and not any(isinstance(t, Tensor) for t in inputs)
    examples: list[Any] = inputs if several else [inputs]  # type: ignore[assignment]
    if not examples or not all(isinstance(e, Tensor | tuple | list | Mapping) for e in examples):
        raise TypeError(
            "inputs must be a tuple of arguments, a dict of keywords, or a list of those"
        )
    return [(e,) if isinstance(e, Tensor) else e for e in examples]


def verify(
    model: torch.nn.Module,
    path: str | os.PathLike[str],
    inputs: object,
    *,
    tolerance: float | None = None,
) -> Report:
    """Runs a module, its file as standard operators, and its file with our kernels.

    The file runs on the device that the module's results are on. Neither the module nor the inputs
    change. A file with no fused node can match too; that gives a warning, and a line in the report.

    Args:
        inputs: a tuple of arguments or a dict of keywords, or a list of such examples. Shapes other
            than the exported one find frozen axes.
        tolerance: the error allowed, as a share of an output's largest value. Default: 1e-4 in
            float32, 1/128 in float16 and 1/16 in bfloat16.
    """
    examples, modes = _examples(inputs), {module: module.training for module in model.modules()}
    sessions: dict[str, ort.InferenceSession] = {}
    rows = []
    for number, example in enumerate(examples, 1):
        own = tree_map_only(
            Tensor, Tensor.clone, dict(example) if isinstance(example, Mapping) else example
        )
        try:
            with torch.no_grad():
                results = model.eval()(**own) if isinstance(own, Mapping) else model.eval()(*own)
        finally:
            for module, training in modes.items():
                module.training = training
        device = next((t.device for t in tree_leaves(results) if isinstance(t, Tensor)), None)
        if device is None:
            raise TypeError(f"the model returns a {type(results).__name__}; expected tensors")
        for name, fused in PATHS.items():
            if name not in sessions:
                sessions[name] = onnx_ops.session(path, device=device, fused=fused)
            feeds = _named("inputs", sessions[name].get_inputs(), example)
            wanted = _named("outputs", sessions[name].get_outputs(), results)
            # A float32 result may have been computed in a narrower type.
            shares = [
                TOLERANCES.get(t.dtype, 0.0)
                for t in (*model.parameters(), *feeds.values(), *wanted.values())
            ]
            share = max(shares) if tolerance is None else tolerance
            allowed = {
                key: share * largest_value(t) * t.is_floating_point() for key, t in wanted.items()
            }
            run = functools.partial(_run_bound, sessions[name], feeds, wanted)
            rows += compare(f"example {number}", name, run, wanted, allowed)
    fused_nodes = len(functions.fused_nodes(ir.load(path, format="protobuf")))
    if not fused_nodes:
        warnings.warn(
            f"{_NOTHING_FUSED} Write it with te_softmax.export, from a model that calls our "
            "operators, or run `te-softmax fuse` on it",
            stacklevel=2,
        )
    return Report(rows, fused_nodes)
