"""Tunes an exported language model for ONNX Runtime's CUDA provider as it is loaded.

It goes beyond `tuning.py` with operators that have no standard form, so they never reach a file.
"""

import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from onnx_ops.graph.patterns import MICROSOFT
from onnx_ops.ops.table import DOMAIN, VERSION
from onnx_ops.passes.attention import absorb_transposes
from onnx_ops.passes.input_checks import drop_lookup_checks
from onnx_ops.passes.layers import fuse_norms_and_gelus
from onnx_ops.passes.lookups import fuse_lookups
from onnx_ops.passes.rotary import fuse_rotations
from onnx_ops.passes.tuning import use_our_nodes

# The tensors of TsNextToken
DRAWS, NEXT_TOKEN = "draws", "next_token"
CONTROLS, COUNTS, LOGPROBS = "controls", "counts", "logprobs"


def tune(model: ir.Model, max_positions: int) -> None:
    fuse_layers(model, max_positions)
    pick_next_token(model.graph)


def fuse_layers(model: ir.Model, max_positions: int) -> None:
    drop_lookup_checks(model)  # the host checks
    shapes = use_our_nodes(model, max_positions)
    # ONNX Runtime's own fused nodes take some of what is left, as around quantised weights.
    fuse_rotations(model, shapes, max_positions)
    fuse_norms_and_gelus(model.graph, shapes)
    RemoveUnusedNodesPass()(model)
    fuse_lookups(model, shapes)
    absorb_transposes(model)
    model.opset_imports.update({MICROSOFT: 1, DOMAIN: VERSION})


def pick_next_token(graph: ir.Graph, *, controlled: bool = False) -> None:
    """`controlled` adds min-p, the penalties and log-probabilities."""
    logits, kinds = graph.outputs[0], ir.DataType
    rows = str(logits.shape[0]) if logits.shape else None
    inputs = [ir.val(DRAWS, kinds.DOUBLE, [rows, 4])]
    outputs = [ir.val(NEXT_TOKEN, kinds.INT64, [rows])]
    if controlled:
        inputs.append(ir.val(CONTROLS, kinds.DOUBLE, [rows, 6]))
        inputs.append(ir.val(COUNTS, kinds.INT32, [None, None]))
        outputs.append(ir.val(LOGPROBS, kinds.FLOAT, [rows, None, 2]))
    op_type = "ControlledNextToken" if controlled else "NextToken"
    graph.inputs.extend(inputs)
    graph.append(ir.Node(DOMAIN, op_type, [logits, *inputs], outputs=outputs))
    graph.outputs.extend(outputs)
