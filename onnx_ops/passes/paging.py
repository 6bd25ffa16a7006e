"""Turns an exported decoder into a step over packed tokens whose caches lie in pages.

A transformer treats every token alone, except in attention. So the step is the same graph on a
batch of one row, with other attention nodes, and with each sequence's last token in place of the
row's last.
"""

from collections.abc import Sequence

import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedFunctionsPass, RemoveUnusedNodesPass

from onnx_ops.graph.builder import IrGraph, Value
from onnx_ops.graph.patterns import inputs_of, number, replace_with
from onnx_ops.ops.attention import HEADS_FIRST
from onnx_ops.ops.functions import add_functions
from onnx_ops.ops.masks import UNBOUNDED
from onnx_ops.ops.table import (
    CACHED_ATTENTION,
    DOMAIN,
    LOOKUP,
    PAGED_ATTENTION,
    QUANTISED_PAGED_ATTENTION,
    STACKED_CACHED_ATTENTION,
    TUNED_ONLY,
    VARIANTS,
)
from onnx_ops.passes.caches import is_cached_attention

OFFSETS, LAST_TOKENS = "cu_seqlens", "last_tokens"
_ONLY_RESHAPE = ("Unsqueeze", "Reshape", "Identity", "Cast")

# How many earlier tokens a layer sees, or None for all -> the names of those layers' caches
Windows = dict[int | None, list[str]]


class NotPageableError(ValueError):
    """The graph is not as the export wrote it."""


def table_name(pool: int) -> str:
    return f"page_table.{pool}"


def page(model: ir.Model, max_positions: int, *, fused: bool, in_8_bits: bool = False) -> Windows:
    """Layers with the same window share a page table; the tables are in the result's order.

    Unless `fused`, every node has a standard fallback. A cache `in_8_bits` gains a second tensor,
    whose name ends in `.scales`.
    """
    graph = model.graph
    inputs = {str(value.name): value for value in graph.inputs}
    layers = list(filter(is_cached_attention, graph))
    if not layers:
        raise NotPageableError("it has no attention node of te_softmax")
    mask, lengths = inputs["attention_mask"], inputs["lengths"]
    lengths.shape = ir.Shape(["sequences"])
    offsets = _add_input(graph, OFFSETS, "offsets")
    _take_last_tokens(model, _add_input(graph, LAST_TOKENS, "sequences"))

    windows: Windows = {}
    tables: dict[int | None, ir.Value] = {}
    for node in layers:
        left = node.attributes.get_int("window_left", UNBOUNDED)
        window = left if 0 <= left < max_positions - 1 else None
        if window not in tables:
            tables[window] = _add_input(graph, table_name(len(tables)), "sequences", "entries")
        named = _inputs_by_name(node, mask)
        for cache, present in zip(("k_cache", "v_cache"), node.outputs[1:], strict=True):
            past = named[cache]
            past.shape = ir.Shape([f"pages.{window}", past.shape[1], "page_size", past.shape[3]])
            present.shape = past.shape
            windows.setdefault(window, []).append(past.name)
        pages = [named["k_cache"], named["v_cache"], tables[window], lengths, offsets]
        scales = [_add_scales(graph, past) for past in pages[:2] if in_8_bits]
        windows[window] += [str(past.name) for past in scales]
        _page_layer(model, node, named, pages, scales, fused)

    inputs = {str(value.name): value for value in graph.inputs}
    pasts = {name for names in windows.values() for name in names}
    for output in graph.outputs:
        if (past := str(output.name).replace("present", "past")) in pasts:
            output.type, output.shape = inputs[past].type, inputs[past].shape
    RemoveUnusedNodesPass()(model)
    if mask.uses() or pasts != {name for name in inputs if name.startswith("past.")}:
        raise NotPageableError("other nodes than attention read its mask or its caches")
    graph.inputs.remove(mask)
    RemoveUnusedFunctionsPass()(model)
    if not fused:
        add_functions(model)
    return windows


def _add_input(graph: ir.Graph, name: str, *axes: str) -> ir.Value:
    graph.inputs.append(value := ir.val(name, ir.DataType.INT32, axes))
    return value


def _add_scales(graph: ir.Graph, past: Value) -> ir.Value:
    past.type = ir.TensorType(ir.DataType.INT8)
    graph.inputs.append(ir.val(f"{past.name}.scales", ir.DataType.FLOAT, [*past.shape[:3], 1]))
    return graph.inputs[-1]


def _inputs_by_name(node: ir.Node, mask: ir.Value) -> dict[str, Value]:
    """Leaves out the mask of the padding, which a packed step has none of."""
    operator, given = VARIANTS[node.op_type]
    named: dict[str, Value] = dict(zip(operator.input_names(given), node.inputs, strict=True))
    source = named.pop("mask", mask)
    while (maker := source.producer()) is not None and maker.op_type in _ONLY_RESHAPE:
        source = maker.inputs[0]
    is_known = operator in (CACHED_ATTENTION, STACKED_CACHED_ATTENTION) and "bias" not in named
    if not is_known or source is not mask:
        raise NotPageableError(f"its {node.op_type} takes more than the mask of the padding")
    return named


def _page_layer(
    model: ir.Model,
    node: ir.Node,
    named: dict[str, Value],
    pages: list[Value],
    scales: list[Value],
    fused: bool,
) -> None:
    nodes: list[ir.Node] = []
    g = IrGraph(nodes, model.opset_imports[""])
    extras = {name: named[name] for name in PAGED_ATTENTION.optional if name in named}
    kept = [*PAGED_ATTENTION.neutral, *["overlaps"] * ("qkv" in named and fused)]
    attributes = {a.name: a.value for a in node.attributes.values() if a.name in kept}

    def attend(op_type: str, *new: Value) -> Sequence[Value]:
        prefixes = PAGED_ATTENTION.name(extras).removesuffix(PAGED_ATTENTION.base_name)
        inputs = [*new, *pages, *scales, *extras.values()]
        return g.node(
            prefixes + op_type, inputs, attributes, domain=DOMAIN, outputs=3 + len(scales)
        )

    unstacked = (QUANTISED_PAGED_ATTENTION if scales else PAGED_ATTENTION).base_name
    if "qkv" in named and fused:
        out, *presents = attend(f"Stacked{unstacked}", named["qkv"])
    elif "qkv" in named:
        out, *presents = attend(unstacked, *_unstack(g, named))
        out = g.unsqueeze(g.op("Flatten", out), 0)
    else:
        is_heads_first = tuple(node.attributes.get_ints("perm", HEADS_FIRST)) == HEADS_FIRST

        def turned(value: Value) -> Value:
            return g.op("Transpose", value, perm=(0, 2, 1, 3)) if is_heads_first else value

        out, *presents = attend(unstacked, *(g.squeeze(turned(named[x]), 0) for x in "qkv"))
        out = turned(g.unsqueeze(out, 0))
    replace_with(node, nodes, [out, *presents[:2]], "paged")
    for past, present in zip(scales, presents[2:], strict=True):
        present.name = past.name.replace("past", "present")
        model.graph.outputs.append(present)


def _unstack(g: IrGraph, named: dict[str, Value]) -> list[Value]:
    """`[1, tokens, q | k | v]` as three of `[tokens, heads, size]`."""
    _, heads, _, size = named["k_cache"].shape
    v_size = named["v_cache"].shape[3]
    rows, v_start = g.squeeze(named["qkv"], 0), -heads * v_size
    k_start = v_start - heads * size
    parts = []
    for start, end, each in (
        (0, k_start, size),
        (k_start, v_start, size),
        (v_start, 2**62, v_size),
    ):
        part = g.op("Slice", rows, g.constant([start]), g.constant([end]), g.constant([1]))
        parts.append(g.op("Reshape", part, g.constant([0, -1, each])))
    return parts


def _take_last_tokens(model: ir.Model, last_tokens: ir.Value) -> None:
    """Replaces the `hidden[:, -1]` before the head."""
    nodes = list(model.graph)
    for place, node in reversed(list(enumerate(nodes))):
        hidden, index = inputs_of(node.outputs[0], "Gather", 2)
        if number(index) == -1 and node.attributes.get_int("axis", 0) == 1:
            _forget_shapes_after(node, nodes[place:])
            new: list[ir.Node] = []
            g = IrGraph(new, model.opset_imports[""])
            inputs = {"table": g.squeeze(hidden, 0), "indices": last_tokens}
            if hidden.producer().op_type in TUNED_ONLY:
                rows = LOOKUP.emit(g, inputs, {"overlaps": 1}, fused=True)
            else:
                rows = [g.op("Gather", *inputs.values())]
            replace_with(node, new, rows, "paged")
            return
    raise NotPageableError("it does not take each row's last token before its head")


def _forget_shapes_after(first: ir.Node, nodes: Sequence[ir.Node]) -> None:
    """From there on a row is a sequence, and no longer the batch's one row."""
    later = set(first.outputs)
    for node in nodes:
        if later.intersection(node.inputs):
            later.update(node.outputs)
    for value in later:
        is_kept = value.is_graph_output() and value.shape
        value.shape = ir.Shape(["sequences", *value.shape[1:]]) if is_kept else None  # type: ignore[index]
