"""The pattern matcher of the passes and the fusion rules: small steps from a value to a node."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt
import onnx_ir as ir

MICROSOFT = "com.microsoft"  # the domain of ONNX Runtime's own operators


def producer(value: ir.Value | None, op_type: str) -> ir.Node | None:
    """The node that makes `value`, if it is this standard operator."""
    node = None if value is None else value.producer()
    return node if node is not None and (node.domain, node.op_type) == ("", op_type) else None


def consumer(value: ir.Value, op_type: str) -> ir.Node | None:
    """The node that reads `value`, if it is this standard operator and nothing else does."""
    nodes = list(value.consumers())
    if value.is_graph_output() or len(nodes) != 1:
        return None
    return producer(nodes[0].outputs[0], op_type)


def inputs_of(value: ir.Value | None, op_type: str, count: int) -> list[Any]:
    """The first inputs of the node that makes `value`. All None unless it is this operator."""
    node = producer(value, op_type)
    return [*(node.inputs if node else ()), *[None] * count][:count]


def ancestors(values: Iterable[ir.Value | None]) -> set[ir.Node]:
    """The nodes that it takes to compute these."""
    found, pending = set(), list(values)
    while pending:
        value = pending.pop()
        if value is not None and (node := value.producer()) and node not in found:
            found.add(node)
            pending += node.inputs
    return found


def before_cast(value: ir.Value | None) -> ir.Value | None:
    return inputs_of(value, "Cast", 1)[0] or value


def perm_of(value: ir.Value | None) -> tuple[int, ...]:
    """The `perm` of the Transpose that makes `value`. Empty if there is none."""
    node = producer(value, "Transpose")
    return tuple(node.attributes.get_ints("perm", ())) if node else ()


def number(value: ir.Value | None) -> float | None:
    """The value of a constant with one element."""
    tensor = None if value is None else ir.convenience.get_const_tensor(value)
    return float(tensor.numpy().reshape(())) if tensor is not None and tensor.size == 1 else None


def add_constant(
    graph: ir.Graph, name: str, numbers: npt.ArrayLike, dtype: ir.DataType | None = None
) -> ir.Value:
    """In float32, unless another type is given."""
    array = np.asarray(numbers).astype((dtype or ir.DataType.FLOAT).numpy())
    tensor = ir.tensor(array)
    graph.register_initializer(value := ir.val(name, tensor.dtype, array.shape, const_value=tensor))
    return value


def replace(old: ir.Node, new: ir.Node, values: Sequence[ir.Value | None]) -> None:
    """Puts `new` before `old`. Its outputs take over from `values`, with their names.

    Nodes that this leaves unused stay in the graph.
    """
    assert old.graph is not None
    old.graph.insert_before(old, new)
    for output, value in zip(new.outputs, values, strict=True):
        if value is None:
            output.name = ""
        else:
            take_over(value, output)


def replace_with(
    old: ir.Node, nodes: list[ir.Node], results: Sequence[ir.Value], label: str
) -> None:
    """Likewise for several nodes, whose `results` take over from the outputs of `old`."""
    insert_named(old, nodes, label)
    for before, after in zip(old.outputs, results, strict=True):
        take_over(before, after)


def insert_named(old: ir.Node, nodes: list[ir.Node], label: str) -> None:
    """Puts `nodes` before `old`, and names their outputs after its first."""
    assert old.graph is not None
    stem = old.outputs[0].name
    for count, value in enumerate(value for node in nodes for value in node.outputs):
        value.name = f"{stem}.{label}.{count}"
    old.graph.insert_before(old, nodes)


def take_over(before: ir.Value, after: ir.Value) -> None:
    """Gives `after` the name, type and readers of `before`."""
    name, before.name = before.name, f"{before.name}.replaced"
    after.name, after.type, after.shape = name, before.type, before.shape
    before.replace_all_uses_with(after, replace_graph_outputs=True)
