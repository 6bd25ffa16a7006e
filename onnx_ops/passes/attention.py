"""Lets attention nodes read and write tensors as the model has them, which saves copies."""

import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from onnx_ops.graph.builder import IrGraph
from onnx_ops.graph.patterns import consumer, inputs_of, perm_of, producer, replace
from onnx_ops.ops.attention import HEADS_FIRST, TOKENS_FIRST
from onnx_ops.ops.functions import fused_nodes
from onnx_ops.ops.table import (
    ATTENTION,
    CACHED_ATTENTION,
    DOMAIN,
    STACKED_CACHED_ATTENTION,
    VARIANTS,
)
from onnx_ops.passes.caches import is_cached_attention
from onnx_ops.passes.shapes import Shapes, same
from onnx_ops.passes.sizes import fold_sizes


def expand_weights(model: ir.Model) -> None:
    """Gives learned queries, keys or values the batch of the others.

    PyTorch's SDPA broadcasts them, which an example with a batch of one does not show.
    """
    varying: set[ir.Value | None] = set(model.graph.inputs)
    for node in list(model.graph):
        is_attention = node.domain == DOMAIN and VARIANTS[node.op_type][0] is ATTENTION
        has_body = any(a.type == ir.AttributeType.GRAPH for a in node.attributes.values())
        if has_body or varying.intersection(node.inputs):
            varying.update(node.outputs)
        if is_attention and (batched := [v for v in node.inputs[:3] if v in varying]):
            nodes: list[ir.Node] = []
            g = IrGraph(nodes, model.opset_imports[""])
            for index, value in enumerate(node.inputs[:3]):
                if value not in varying:
                    shape = g.shape(g.length(batched[0], 0), *[g.constant(1)] * 3)
                    node.replace_input_with(index, g.op("Expand", value, shape))
            model.graph.insert_before(node, nodes)


def absorb_transposes(model: ir.Model) -> None:
    """Lets attention read and write `[batch, tokens, heads, size]` where the model has that.

    PyTorch's four transposes around attention are views; in ONNX each would be a copy.
    """
    for node in fused_nodes(model):
        if tuple(node.attributes.get_ints("perm", ())) != HEADS_FIRST or node.graph is None:
            continue
        out = node.outputs[0]
        after = consumer(out, "Transpose")
        if after is None or after.graph is not node.graph:
            continue
        result = after.outputs[0]
        if any(perm_of(value) != TOKENS_FIRST for value in (*node.inputs[:3], result)):
            continue
        node.attributes["perm"] = ir.AttrInt64s("perm", TOKENS_FIRST)
        for index, value in enumerate(node.inputs[:3]):
            before = producer(value, "Transpose")
            assert value is not None and before is not None
            node.replace_input_with(index, before.inputs[0])
            if not value.uses() and not value.is_graph_output() and before.graph is not None:
                before.graph.remove(before, safe=True)
        result.replace_all_uses_with(out, replace_graph_outputs=True)
        node.graph.remove(after, safe=True)
        out.name, out.shape = result.name, result.shape


def absorb_splits(model: ir.Model) -> None:
    """Lets cached attention take `[batch, tokens, q | k | v]` and give `[batch, tokens, width]`.

    A step of generation is bound by its number of nodes, so its shape arithmetic goes too.
    """
    if not any(map(is_cached_attention, model.graph)):
        return
    shapes = Shapes(model)
    fold_sizes(model, shapes)
    for node in list(filter(is_cached_attention, model.graph)):
        operator, given = VARIANTS[node.op_type]
        if operator is not CACHED_ATTENTION or not (found := _stacked(node, shapes)):
            continue
        qkv, merged = found
        stacked = ir.Node(
            DOMAIN,
            STACKED_CACHED_ATTENTION.name(given),
            [qkv, *node.inputs[3:]],
            [a for a in node.attributes.values() if a.name in STACKED_CACHED_ATTENTION.neutral],
            num_outputs=3,
        )
        replace(node, stacked, [merged, *node.outputs[1:]])
    RemoveUnusedNodesPass()(model)


def _stacked(node: ir.Node, shapes: Shapes) -> tuple[ir.Value, ir.Value] | None:
    """What q, k and v are cut from, and the result with its heads merged."""
    merge = consumer(node.outputs[0], "Reshape")
    if tuple(node.attributes.get_ints("perm", ())) != TOKENS_FIRST or merge is None:
        return None
    parts = [inputs_of(value, "Reshape", 1)[0] for value in node.inputs[:3]]
    split = producer(parts[0], "Split")
    if split is None or list(split.outputs) != parts or (qkv := split.inputs[0]) is None:
        return None
    merged, rows = merge.outputs[0], shapes.of(qkv)[:2]
    found = [shapes.of(value) for value in (qkv, merged, *node.inputs[:3])]
    keep_rows = all(same(shape[:2], rows) for shape in found)
    cuts_width = split.attributes.get_int("axis", 0) in (2, -1)
    has_ranks = list(map(len, found)) == [3, 3, 4, 4, 4]
    return (qkv, merged) if keep_rows and cuts_width and has_ranks else None
