"""Stores a graph's matrices in 8 or 4 bits, in the standard form that ONNX Runtime fuses.

That form is DequantizeLinear straight before MatMul, with blocks along the sum. An embedding keeps
a row for each token. A head that is tied to it reads it through a Transpose, which is folded as the
graph is loaded.
"""

import warnings
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from onnx_ops.graph import rounding
from onnx_ops.graph.builder import IrGraph, Value
from onnx_ops.graph.patterns import consumer, replace_with
from onnx_ops.graph.rounding import BLOCK_SIZE
from onnx_ops.ops.functions import add_functions

BITS = {"int8": 8, "int4": 4}
_OPSET, _IR_VERSION = 21, 10  # the first with blocks and 4-bit types
_OBSERVED = ".input_squares"
_LEAST_SIDE = 16  # a thinner matrix, such as a classifier's, saves nothing


class _Readers(NamedTuple):
    lookups: list[ir.Node]
    products: list[ir.Node]  # one at most
    is_turned: bool  # whether the products sum along the matrix's rows


def _readers(weight: ir.Value, is_turned: bool = False) -> _Readers | None:
    """None if anything else reads it, or if the blocks cannot suit all that do."""
    lookups, products, turns = [], [], set()
    for node, index in weight.uses():
        flag = node.attributes.get_int
        if node.graph is not weight.graph or node.domain:
            return None
        if (node.op_type, index) == ("Gather", 0) and not flag("axis", 0) and not is_turned:
            lookups.append(node)
            turns.add(True)
        elif (node.op_type, index) == ("MatMul", 1) or (index == 1 and _is_plain_gemm(node)):
            products.append(node)
            turns.add(is_turned != bool(flag("transB", 0)))
        elif node.op_type == "Transpose" and (found := _readers(node.outputs[0], not is_turned)):
            products += found.products
            turns.add(found.is_turned)
        else:
            return None
    # ONNX Runtime fuses no product whose matrix another shares, and would widen it at every run.
    return _Readers(lookups, products, *turns) if len(turns) == 1 and len(products) < 2 else None


def _is_plain_gemm(node: ir.Node) -> bool:
    factors = [node.attributes.get_float(name, 1.0) for name in ("alpha", "beta")]
    return node.op_type == "Gemm" and factors == [1, 1] and not node.attributes.get_int("transA", 0)


def _matrices(model: ir.Model) -> Iterator[tuple[ir.Value, ir.TensorProtocol, _Readers | None]]:
    for weight in list(model.graph.initializers.values()):
        tensor = weight.const_value
        assert tensor is not None
        is_matrix = len(tensor.shape) == 2 and min(tensor.shape.numpy()) >= _LEAST_SIDE
        if is_matrix and tensor.dtype.is_floating_point():
            yield weight, tensor, _readers(weight)


def observe(model: ir.Model) -> None:
    """Makes the graph give, for each matrix, the sums of squares of what it is multiplied by."""
    nodes: list[ir.Node] = []
    g, outputs = IrGraph(nodes, model.opset_imports[""]), []
    for weight, tensor, readers in _matrices(model):
        if readers is None or not readers.products:
            continue
        shape = g.constant([-1, tensor.shape.numpy()[readers.is_turned]])
        rows = g.op("Reshape", readers.products[0].inputs[0], shape)
        outputs.append(g.op("ReduceSumSquare", rows, g.constant([0]), keepdims=0))
        outputs[-1].name, outputs[-1].dtype = f"{weight.name}{_OBSERVED}", tensor.dtype
    model.graph.extend(nodes)
    model.graph.outputs.extend(outputs)


def quantise(
    model: ir.Model, weights: str, vocabulary: int, observed: Mapping[str, rounding.Array]
) -> None:
    """Embeddings and the head keep 8 bits. Small tables, such as the positions', stay as they are.

    Args:
        observed: the outputs of a run after `observe`.
    """
    kept, last = [], [node for node in model.graph if node.op_type in ("MatMul", "Gemm")][-1:]
    for weight, tensor, readers in _matrices(model):
        if readers is None:
            kept.append(weight.name)
        elif readers.products or tensor.shape.numpy()[0] >= vocabulary:
            matrix = tensor.numpy().T if readers.is_turned else tensor.numpy()
            is_head = readers.products == last and matrix.shape[1] == vocabulary
            bits = 8 if readers.lookups or is_head else BITS[weights]
            try:
                arrays = rounding.rounded(matrix, bits, observed.get(f"{weight.name}{_OBSERVED}"))
            except OverflowError as error:
                raise ValueError(f"cannot quantise {weight.name}: {error}") from None
            del matrix
            if isinstance(tensor, ir.ExternalTensor):
                tensor.release()
            _store(model.graph, str(weight.name), arrays, readers)
    if kept:
        warnings.warn(
            f"{len(kept)} of the matrices, such as {kept[0]}, keep all their bits, since the model "
            "does more with each than one product",
            stacklevel=1,
        )
    RemoveUnusedNodesPass()(model)
    _raise_opset(model)


def _raise_opset(model: ir.Model) -> None:
    """From 20, only GroupNormalization changes its meaning, and torch does not write that."""
    model.opset_imports[""], model.ir_version = _OPSET, max(model.ir_version, _IR_VERSION)
    add_functions(model)


def _store(graph: ir.Graph, name: str, arrays: rounding.Rounded, readers: _Readers) -> None:
    stored = []
    for field, array in arrays._asdict().items():
        if array is not None:
            part = rounding.tensor_of(array.T if readers.lookups else array)
            stored.append(
                ir.val(f"{name}.{field}", part.dtype, part.shape.numpy(), const_value=part)
            )
            graph.register_initializer(stored[-1])
    for node in readers.lookups:
        _look_up(node, stored)
    for node in readers.products:
        _multiply(node, stored, is_table=bool(readers.lookups))


def _look_up(node: ir.Node, stored: list[ir.Value]) -> None:
    """Widens only the rows that it reads."""
    nodes: list[ir.Node] = []
    g, (table, _), name = IrGraph(nodes, _OPSET), stored, node.name
    values, scales = (g.op("Gather", part, node.inputs[1]) for part in stored)
    node.name = None
    nodes[0].name, nodes[1].name = name, f"{name} (scales)"  # an error quotes it
    assert table.shape is not None
    block_of = g.constant([column // BLOCK_SIZE for column in range(table.shape.numpy()[1])])
    scales = g.op("Gather", scales, block_of, axis=-1)
    rows = g.op("Mul", g.op("Cast", values, to=stored[1].dtype), scales)
    replace_with(node, nodes, [rows], "quantised")


def _multiply(node: ir.Node, stored: list[ir.Value], *, is_table: bool) -> None:
    nodes: list[ir.Node] = []
    g = IrGraph(nodes, _OPSET)
    parts: list[Value] = [g.op("Transpose", part) if is_table else part for part in stored]
    matrix = g.op("DequantizeLinear", *parts, axis=0, block_size=BLOCK_SIZE)
    result = g.op("MatMul", node.inputs[0], matrix)
    # ONNX Runtime would join an Add and an activation into a Gemm, which has no quantised kernel.
    if bias := list(filter(None, node.inputs[2:])):
        result = g.op("Sum", *bias, result)
    elif (add := consumer(node.outputs[0], "Add")) and len(node.outputs[0].shape or ()) < 3:
        add.op_type = "Sum"
    replace_with(node, nodes, [result], "quantised")
