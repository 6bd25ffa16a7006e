"""Makes one launch of an embedding, with its scales and what is added to it.

The same node takes the real tokens out of a padded batch, and puts them back.
"""

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from onnx_ops.graph.builder import IrGraph, Value
from onnx_ops.graph.patterns import ancestors, inputs_of, producer, replace_with
from onnx_ops.graph.rounding import BLOCK_SIZE
from onnx_ops.ops.lookup import INT8_LOOKUP, LOOKUP
from onnx_ops.passes.parts import Parts, both_orders, is_private
from onnx_ops.passes.shapes import Shapes, same

Found = dict[str, Value]  # a node's inputs


def fuse_lookups(model: ir.Model, shapes: Shapes) -> None:
    parts, taken = Parts(shapes), set[ir.Value]()
    for node in reversed(list(model.graph)):
        result = node.outputs[0]
        if result in taken or not parts.width(result):
            continue
        nodes: list[ir.Node] = []
        g, found = IrGraph(nodes, model.opset_imports[""]), _found(result, shapes)
        for rows, residual in both_orders(result, "Add"):
            fits = is_private(rows) and _can_add(rows, residual, shapes)
            if fits and not found and (found := _found(rows, shapes)):
                found["residual"] = residual
                taken.add(rows)
        if found:
            new = _emit(g, found, shapes)
        elif packed := _packed(result, shapes):
            table, indices = packed
            found = {"table": g.squeeze(table, 0), "indices": indices}
            new = g.unsqueeze(_emit(g, found, shapes), 0)
        else:
            continue
        replace_with(node, nodes, [new], "lookup")
        shapes.inherit(new, result)
    RemoveUnusedNodesPass()(model)


def _emit(g: IrGraph, found: Found, shapes: Shapes) -> ir.Value:
    # A step's first launch waits for its inputs in full, since later ones read them early.
    read = (value for node in ancestors([found["table"]]) for value in filter(None, node.inputs))
    attributes = {"overlaps": int("residual" in found or any(v.is_graph_input() for v in read))}
    first, rest, more = inputs_of(found["table"], "Concat", 3)
    zeros = ir.convenience.get_const_tensor(first) if first and rest and not more else None
    is_one_row = zeros is not None and same(shapes.of(first), [1, *shapes.of(found["table"])[1:]])
    if zeros is not None and is_one_row and "scales" not in found and not any(zeros.tobytes()):
        found, attributes = {**found, "table": rest}, {**attributes, "zero_row": 1}
    operator = INT8_LOOKUP if "scales" in found else LOOKUP
    return operator.emit(g, found, attributes, fused=True)[0]


def _can_add(rows: ir.Value, residual: ir.Value, shapes: Shapes) -> bool:
    """Rows may be broadcast to a residual that has one for every token."""
    own, other, declared = shapes.of(rows), shapes.of(residual), list(residual.shape or ())
    inputs = [list(value.shape or ()) for value in rows.graph.inputs] if rows.graph else []
    is_whole = len(own) == 3 and declared[:-1] in inputs and same(own[2:], other[2:])
    return rows is not residual and bool(own) and (is_whole or same(own, other))


def _gathered(value: ir.Value | None, axis: int, shapes: Shapes) -> list[Value]:
    """The table and the indices, if it has two axes from `axis` on, and they are not fixed."""
    node, (table, indices) = producer(value, "Gather"), inputs_of(value, "Gather", 2)
    if not node or node.attributes.get_int("axis", 0) != axis or len(shapes.of(table)) != axis + 2:
        return []
    return [table, indices] if ir.convenience.get_const_tensor(indices) is None else []


def _packed(value: ir.Value, shapes: Shapes) -> list[Value]:
    found = _gathered(value, 1, shapes)
    return found if found and shapes.of(found[0])[0] == 1 else []


def _found(value: ir.Value, shapes: Shapes) -> Found:
    if plain := _gathered(value, 0, shapes):
        return dict(zip(("table", "indices"), plain, strict=True))
    widened, spread = inputs_of(value, "Mul", 2)
    values = _gathered(inputs_of(widened, "Cast", 1)[0], 0, shapes)
    of_rows, blocks = inputs_of(spread, "Gather", 2)
    scales, node = _gathered(of_rows, 0, shapes), producer(spread, "Gather")
    if not (values and scales and node and values[1] is scales[1]):
        return {}
    each, wanted = ir.convenience.get_const_tensor(blocks), Parts(shapes).width(value) or 0
    is_8_bit = shapes.dtype(values[0]) == ir.DataType.INT8 and node.attributes.get_int("axis") == -1
    in_blocks = each is not None and np.array_equal(each.numpy(), np.arange(wanted) // BLOCK_SIZE)
    found = {"scales": scales[0], "table": values[0], "indices": values[1]}
    return found if is_8_bit and in_blocks else {}
