"""Tunes an exported model for CUDA, with nodes of ours that have standard fallbacks."""

from collections import Counter

import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedFunctionsPass, RemoveUnusedNodesPass

from onnx_ops.graph.patterns import inputs_of, replace
from onnx_ops.ops.functions import add_functions
from onnx_ops.ops.table import ALL_VARIANTS, DOMAIN
from onnx_ops.passes.attention import absorb_transposes
from onnx_ops.passes.joining import join_rotations
from onnx_ops.passes.linears import fuse_linears
from onnx_ops.passes.lookups import fuse_lookups
from onnx_ops.passes.parts import both_orders, is_private
from onnx_ops.passes.shapes import Shapes, same
from onnx_ops.passes.sizes import measure_inputs

_SUMS = ("MatMul", "Gemm", "Einsum", "Conv", "Reduce")  # how their names start
_LAUNCH_NOTHING = ("Reshape", "Squeeze", "Unsqueeze", "Shape")


def tune(model: ir.Model, max_positions: int) -> dict[str, int]:
    """Keeps its inputs and outputs, and returns what is `unfused`."""
    fuse_lookups(model, use_our_nodes(model, max_positions))
    absorb_transposes(model)
    join_rotations(model.graph)
    RemoveUnusedNodesPass()(model)
    add_functions(model)
    RemoveUnusedFunctionsPass()(model)
    return unfused(model)


def use_our_nodes(model: ir.Model, max_positions: int) -> Shapes:
    shapes = Shapes(model)
    _drop_identities(model.graph, shapes)
    _declare_sizes(model.graph, shapes)
    measure_inputs(model, shapes)
    _chain_sums(model.graph, shapes)
    RemoveUnusedNodesPass()(model)
    fuse_linears(model, shapes, max_positions)
    RemoveUnusedNodesPass()(model)
    return shapes


def _drop_identities(graph: ir.Graph, shapes: Shapes) -> None:
    """And casts that change nothing. An exporter has an Identity for each twin of a weight."""
    for node in list(graph):
        result = node.outputs[0]
        source = inputs_of(result, "Identity", 1)[0] or inputs_of(result, "Cast", 1)[0]
        is_same = shapes.dtype(source) is not None and shapes.dtype(source) == shapes.dtype(result)
        if is_same and not result.is_graph_output():
            result.replace_all_uses_with(source)
            graph.remove(node, safe=True)


def _declare_sizes(graph: ir.Graph, shapes: Shapes) -> None:
    """Those of its outputs that are fixed, which ONNX Runtime cannot infer through our nodes."""
    for output in graph.outputs:
        if output.shape is not None and len(output.shape) == len(found := shapes.of(output)):
            sizes = zip(found, output.shape, strict=True)
            output.shape = ir.Shape([n if isinstance(n, int) else old for n, old in sizes])


def _chain_sums(graph: ir.Graph, shapes: Shapes) -> None:
    """`(a + b) + x` becomes `a + (b + x)` where the first two are products, side by side."""

    def is_product(value: ir.Value) -> bool:
        terms = [value, *inputs_of(value, "Add", 2)]
        return is_private(value) and any(inputs_of(term, "MatMul", 1)[0] for term in terms)

    for node in list(graph):
        result = node.outputs[0]
        for pair, x in both_orders(result, "Add"):
            a, b = inputs_of(pair, "Add", 2)
            is_alike = all(same(shapes.of(term), shapes.of(result)) for term in (a, b, x))
            if (
                is_alike
                and shapes.of(result)
                and is_private(pair)
                and is_product(a)
                and is_product(b)
            ):
                node.prepend(inner := ir.node("Add", [b, x]))
                inner.outputs[0].name = f"{result.name}.inner"
                replace(node, outer := ir.node("Add", [a, inner.outputs[0]]), [result])
                for new in (inner, outer):
                    shapes.inherit(new.outputs[0], result)
                break


def unfused(model: ir.Model) -> dict[str, int]:
    """How many nodes of each type ONNX Runtime runs between the first attention and the last."""
    nodes, after, before = list(model.graph), set[ir.Node](), set[ir.Node]()
    for node in nodes:
        if any(_is_attention(other) or other in after for other in node.predecessors()):
            after.add(node)
    for node in reversed(nodes):
        if any(_is_attention(other) or other in before for other in node.successors()):
            before.add(node)
    between = (node for node in nodes if node in after and node in before)
    return Counter(
        node.op_type
        for node in between
        if node.domain != DOMAIN and node.op_type not in _LAUNCH_NOTHING
    )


def _is_attention(node: ir.Node) -> bool:
    return node.domain == DOMAIN and "Attention" in node.op_type


def make_invariant(model: ir.Model) -> None:
    """For a tuned model. Refuses one in which a node that is not ours adds numbers up."""
    shapes = Shapes(model)
    for node in model.graph.all_nodes():
        has_one_term = node.op_type == "MatMul" and shapes.of(node.inputs[0])[-1:] == [1]
        if node.domain != DOMAIN and node.op_type.startswith(_SUMS) and not has_one_term:
            raise ValueError(
                f"invariant=True does not work for this model: ONNX Runtime runs its {node.op_type}"
                ", which rounds a row differently in each batch"
            )
        if node.domain == DOMAIN and "invariant" in ALL_VARIANTS[node.op_type][0].neutral:
            node.attributes["invariant"] = ir.AttrInt64("invariant", 1)
