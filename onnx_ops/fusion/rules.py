"""Runs the rules over a model."""

import itertools

import onnx_ir as ir
from onnx_ir.passes import common

from onnx_ops import passes
from onnx_ops.fusion.attention_node import AttentionNode
from onnx_ops.fusion.decomposed import Decomposed
from onnx_ops.fusion.opset import upgraded
from onnx_ops.fusion.outcome import Outcome
from onnx_ops.fusion.rule import Refusal
from onnx_ops.ops import functions
from onnx_ops.ops.table import DOMAIN, OLDEST_FUSED_OPSET, VERSION
from onnx_ops.passes.shapes import Shapes
from onnx_ops.passes.sizes import fold_sizes

Reasons = dict[ir.Node, str | None]


def apply(model: ir.Model) -> list[Outcome]:
    """Returns what became of each Attention and Softmax node."""
    nodes = _candidates(model)
    names = {node: node.name or f"of {node.outputs[0].name}" for node in nodes}
    # Opset 15 changed the meaning of nothing in 14.
    is_old = model.opset_imports.get("", 0) < OLDEST_FUSED_OPSET - 1
    reasons = _fuse_upgraded(model, nodes) if is_old and nodes else _fuse(model)
    nested = "it is inside a function or a subgraph"
    return [Outcome(names[node], node.op_type, reasons.get(node, nested)) for node in nodes]


def _candidates(model: ir.Model) -> list[ir.Node]:
    theirs = [function.graph for function in model.functions.values() if function.domain != DOMAIN]
    return [
        node
        for graph in (model.graph, *theirs)
        for node in graph.all_nodes()
        if node.domain == "" and node.op_type in ("Attention", "Softmax")
    ]


def _fuse_upgraded(model: ir.Model, nodes: list[ir.Node]) -> Reasons:
    """The file keeps its opset unless something is fused."""
    try:
        copy = upgraded(model)
    except Refusal as refusal:
        return dict.fromkeys(nodes, str(refusal))
    originals = dict(zip(_candidates(copy), nodes, strict=True))
    reasons = _fuse(copy)
    if None in reasons.values():
        model.graph, model.ir_version = copy.graph, copy.ir_version
        model.functions.update(copy.functions)
    return {originals[node]: reason for node, reason in reasons.items()}


def _fuse(model: ir.Model) -> Reasons:
    """Says what became of each candidate in the main graph."""
    opset = model.opset_imports.get("", 0)
    reasons: Reasons = {
        node: "its result does not go straight to a MatMul"
        for node in _candidates(model)
        if node.graph is model.graph
    }
    if not reasons:
        return reasons
    shapes = Shapes(model, trusts_the_file=True)
    rules = AttentionNode(shapes, opset), Decomposed(shapes, opset)
    for root, rule in itertools.product(model.graph.all_nodes(), rules):
        if (subject := rule.subject(root)) and subject in reasons:
            try:
                rule.apply(root)
                reasons[subject] = None
            except Refusal as refusal:
                reasons[subject] = str(refusal)
    if None in reasons.values():
        model.opset_imports.update({"": max(opset, OLDEST_FUSED_OPSET), DOMAIN: VERSION})
        for function in model.functions.values():
            function.opset_imports[""] = model.opset_imports[""]
        common.RemoveUnusedNodesPass()(model)
        common.NameFixPass()(model)
        fold_sizes(model, Shapes(model))
        passes.absorb_transposes(model)
        functions.add_functions(model)
    return reasons
