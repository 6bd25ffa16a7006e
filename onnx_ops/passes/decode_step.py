"""Tunes an exported language model for ONNX Runtime's CUDA provider as it is loaded.

The operators used here have no standard form, so they never reach a file.
"""

import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from onnx_ops.graph.patterns import MICROSOFT
from onnx_ops.ops.table import DOMAIN, VERSION
from onnx_ops.passes.attention import absorb_transposes
from onnx_ops.passes.input_checks import drop_lookup_checks
from onnx_ops.passes.layers import fuse_norms_and_gelus
from onnx_ops.passes.rotary import fuse_rotations
from onnx_ops.passes.shapes import Shapes

DRAWS, NEXT_TOKEN = "draws", "next_token"


def tune(model: ir.Model, max_positions: int) -> None:
    drop_lookup_checks(model)  # a batch checks on the host
    shapes = Shapes(model)
    fuse_rotations(model, shapes, max_positions)
    fuse_norms_and_gelus(model.graph, shapes)
    _pick_next_token(model.graph)
    RemoveUnusedNodesPass()(model)
    absorb_transposes(model)
    model.opset_imports.update({MICROSOFT: 1, DOMAIN: VERSION})


def _pick_next_token(graph: ir.Graph) -> None:
    draws = ir.val(DRAWS, ir.DataType.DOUBLE, ["batch", 4])
    token = ir.val(NEXT_TOKEN, ir.DataType.INT64, ["batch"])
    graph.inputs.append(draws)
    graph.append(ir.Node(DOMAIN, "NextToken", [graph.outputs[0], draws], outputs=[token]))
    graph.outputs.append(token)
