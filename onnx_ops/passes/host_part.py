"""Splits the work on token ids and masks off an encoder, for the host to do.

Finding the real tokens makes the host wait for the GPU, which no CUDA graph can hold.
"""

import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from onnx_ops.graph.builder import IrGraph
from onnx_ops.graph.patterns import ancestors, inputs_of, insert_named, producer
from onnx_ops.passes.shapes import Shapes

LEAST_TOKENS = "least_tokens"
# From which input on an operator takes sizes
_SIZES_FROM = dict.fromkeys(["Reshape", "Expand", "Tile", "Slice", "Split", "Pad"], 1)
_SIZES_FROM |= dict.fromkeys(["ConstantOfShape", "Range"], 0)


def split(model: ir.Model) -> ir.Model:
    """Returns the host's part. `model` then takes its outputs, and those inputs that it reads.

    That part has one more input. It adds tokens of no sequence, until the layers have that many.
    """
    graph = model.graph
    _pad_tokens(model)
    shapes = Shapes(model)
    computed = [value for value in _handed_over(graph, shapes) if not value.is_graph_input()]
    for value in computed:
        value.dtype = shapes.dtype(value) or ir.DataType.UNDEFINED
        value.shape = ir.Shape([n if isinstance(n, int) else None for n in shapes.of(value)])
    read = {value for node in ancestors(computed) for value in node.inputs}
    part = ir.convenience.extract(graph, [v for v in graph.inputs if v in read], computed)
    part.opset_imports.clear()
    part.opset_imports[""] = model.opset_imports[""]

    for value in computed:
        graph.inputs.append(ir.Value(name=value.name, type=value.type, shape=value.shape))
        value.name = f"{value.name}.on_the_host"
        value.replace_all_uses_with(graph.inputs[-1])
    RemoveUnusedNodesPass()(model)
    for value in [value for value in graph.inputs if not value.uses()]:
        graph.inputs.remove(value)
    return ir.Model(part, ir_version=model.ir_version)


def _handed_over(graph: ir.Graph, shapes: Shapes) -> list[ir.Value]:
    """What follows from the inputs without a weight, where the rest reads it.

    That is integers, and all that comes of a floating-point input, such as the pooling mask. Sizes
    are not among them, since ONNX Runtime keeps those on the host anyway.
    """
    varying = set[ir.Value | None](graph.inputs)
    real = set[ir.Value | None](v for v in graph.inputs if not _is_integer(v, shapes))
    weighted = set[ir.Value | None](
        v for v in graph.initializers.values() if not _is_integer(v, shapes)
    )
    for node in graph:
        for kind in (varying, real, weighted):
            if kind.intersection(node.inputs):
                kind.update(node.outputs)
    light = {
        v
        for v in varying - weighted
        if v and (_is_integer(v, shapes) or (v in real and shapes.has_rank(v)))
    }

    found, seen = dict[ir.Value, None](), set[tuple[ir.Node, bool]]()
    pending = [(value.producer(), False) for value in graph.outputs]
    while pending:
        reader, gives_size = pending.pop()
        if reader is None or (reader, gives_size) in seen:
            continue
        seen.add((reader, gives_size))
        first_size = (
            0 if gives_size and reader.op_type != "Shape" else _SIZES_FROM.get(reader.op_type)
        )
        for index, value in enumerate(reader.inputs):
            is_size = first_size is not None and index >= first_size
            if value in light and not is_size:
                found[value] = None
            elif value is not None:
                pending.append((value.producer(), is_size))
    return list(found)


def _is_integer(value: ir.Value, shapes: Shapes) -> bool:
    kinds = ir.DataType.INT64, ir.DataType.INT32, ir.DataType.BOOL
    return shapes.dtype(value) in kinds and shapes.has_rank(value)


def _pad_tokens(model: ir.Model) -> None:
    """The first NonZero finds the real tokens. Checks reshape its result, which is then turned."""
    first = next((node for node in model.graph if node.op_type == "NonZero"), None)
    for node in model.graph:
        places = source = inputs_of(node.outputs[0], "Transpose", 1)[0]
        while producer(source, "Reshape"):
            (source,) = inputs_of(source, "Reshape", 1)
        if first and source is first.outputs[0]:
            model.graph.inputs.append(least := ir.val(LEAST_TOKENS, ir.DataType.INT64, []))
            nodes: list[ir.Node] = []
            g = IrGraph(nodes, model.opset_imports[""])
            spare = g.op("Max", g.op("Sub", least, g.length(places, 1)), g.constant(0))
            zeros = g.op("Expand", g.constant(0), g.shape(g.constant(1), spare))
            node.replace_input_with(0, g.op("Concat", places, zeros, axis=1))
            insert_named(node, nodes, "padded")
            return
