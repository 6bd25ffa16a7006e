"""Runs the rules over a model."""

import onnx_ir as ir
from onnx_ir.passes import common
from onnxscript import rewriter

from onnx_ops import functions, rewrites
from onnx_ops.fusion.attention_node import AttentionNode
from onnx_ops.fusion.decomposed import Decomposed
from onnx_ops.fusion.outcome import Outcome
from onnx_ops.operators import DOMAIN, OLDEST_FUSED_OPSET, VERSION
from onnx_ops.rewrites.shapes import Shapes
from onnx_ops.rewrites.sizes import fold_sizes


def _is_candidate(node: ir.Node) -> bool:
    return node.domain == "" and node.op_type in ("Attention", "Softmax")


def apply(model: ir.Model) -> list[Outcome]:
    opset = model.opset_imports.get("", 0)
    theirs = [function.graph for function in model.functions.values() if function.domain != DOMAIN]
    nodes = [
        node
        for graph in (model.graph, *theirs)
        for node in graph.all_nodes()
        if _is_candidate(node)
    ]
    names = {node: node.name or f"of {node.outputs[0].name}" for node in nodes}
    reasons: dict[ir.Node, str | None] = {
        node: "its result does not go straight to a MatMul"
        for node in nodes
        if node.graph is model.graph
    }
    # Opset 15 changed the meaning of nothing in 14.
    if opset < OLDEST_FUSED_OPSET - 1:
        reasons = dict.fromkeys(reasons, f"the file's opset is {opset}; convert it to 14 or later")
    else:
        shared = Shapes(model, trusts_the_file=True), reasons
        rules = [AttentionNode.rule(outputs, opset, *shared) for outputs in (1, 2, 3, 4)]
        rewriter.RewriteRuleSet([*rules, Decomposed.rule(*shared)]).apply_to_model(model)
    if None in reasons.values():
        model.opset_imports.update({"": max(opset, OLDEST_FUSED_OPSET), DOMAIN: VERSION})
        for function in model.functions.values():
            function.opset_imports[""] = model.opset_imports[""]
        common.RemoveUnusedNodesPass()(model)
        fold_sizes(model, Shapes(model))
        rewrites.absorb_transposes(model)
        functions.add_functions(model)
    return [
        Outcome(
            names[node], node.op_type, reasons.get(node, "it is inside a function or a subgraph")
        )
        for node in nodes
    ]
