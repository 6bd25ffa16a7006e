"""Rewrites the attention in files that other tools exported into our nodes. One rule per file."""

from collections.abc import Callable

import onnx
import onnx_ir as ir

from onnx_ops.fusion.outcome import Outcome
from onnx_ops.fusion.rules import apply as fuse_in_place
from onnx_ops.graph import files

__all__ = ["Outcome", "fuse", "fuse_in_place"]


def fuse(
    model: onnx.ModelProto, *, report: Callable[[Outcome], object] | None = None
) -> onnx.ModelProto:
    """A copy of `model` in which attention is our nodes, wherever that provably means the same.

    The copy still runs without our library.

    Args:
        report: is told of each Attention and Softmax node: fused, or why not. Try `print`.
    """
    copy = files.from_proto(model)
    for outcome in fuse_in_place(copy):
        if report is not None:
            report(outcome)
    return ir.to_proto(copy)
