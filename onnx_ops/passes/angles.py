"""Works out a graph's rotary angles at every position."""

import functools
from typing import NamedTuple

import numpy as np
import numpy.typing as npt
import onnx_ir as ir

from onnx_ops.graph.patterns import ancestors, inputs_of, number, producer
from onnx_ops.passes import widening
from onnx_ops.runtime.sessions import open_small_model

Floats = npt.NDArray[np.float32]


class Table(NamedTuple):
    rows: Floats  # equal ones are one object
    positions: ir.Value  # each token's row


class Angles:
    def __init__(self, model: ir.Model, max_positions: int) -> None:
        self._model, self._count = model, max_positions
        self._positions = next((v for v in model.graph.inputs if v.name == "position_ids"), None)
        self._tables: list[Floats] = []
        self.table = functools.cache(self._table)

    def _table(self, values: tuple[ir.Value, ...], interleaved: bool) -> Table | None:
        """A row for each position, with one of each pair of the elements of each value.

        None unless the values follow from the position alone, and each pair is equal.
        """
        positions = self._positions
        if positions is None:
            if (found := _before_packing(values)) is None:
                return None
            values, source, positions = found
        else:
            source = positions
        parts = [np.empty((self._count, 0), np.float32)]
        for value in values:
            if (rows := self._rows(source, value)) is None:
                return None
            first, second = (rows[:, ::2], rows[:, 1::2]) if interleaved else np.hsplit(rows, 2)
            if not np.allclose(first, second, rtol=0, atol=1e-6):
                return None
            parts.append(first)
        table = np.hstack(parts)
        for known in self._tables:
            if np.array_equal(known, table):
                return Table(known, positions)
        self._tables.append(table)
        return Table(table, positions)

    def _rows(self, source: ir.Value, value: ir.Value) -> Floats | None:
        try:
            graph = ir.convenience.extract(self._model.graph, [source], [value])
        except ValueError:
            return None
        shape = (1, -1) if source is self._positions else (-1,)
        graph.inputs[0].dtype, graph.inputs[0].shape = (
            ir.DataType.INT64,
            ir.Shape([None] * len(shape)),
        )
        graph.append(widen := ir.node("Cast", list(graph.outputs), {"to": ir.DataType.FLOAT}))
        graph.outputs[0] = widen.outputs[0]
        part = ir.Model(graph, ir_version=self._model.ir_version)
        if any(_moves_bfloat16(node) for node in graph):
            widening.widen(part)
        session = open_small_model(part)
        rows, few = (
            session.run(None, {source.name: np.arange(count).reshape(shape)})[0].reshape(count, -1)
            for count in (self._count, min(self._count, 2))
        )
        # Some angles depend on the sequence's length.
        return rows if np.allclose(rows[:2], few, rtol=0, atol=1e-3) else None


def _moves_bfloat16(node: ir.Node) -> bool:
    """As after `model.to(torch.bfloat16)`. The CPU provider has few such operators."""
    tensors = map(ir.convenience.get_const_tensor, filter(None, node.inputs))
    return any(t is not None and t.dtype == ir.DataType.BFLOAT16 for t in tensors)


def _before_packing(
    values: tuple[ir.Value, ...],
) -> tuple[tuple[ir.Value, ...], ir.Value, ir.Value] | None:
    """An encoder counts its positions, and then looks each real token's angles up.

    Returns the angles before that, the count, and the index.
    """
    lookups = [producer(value, "Gather") for value in values]
    if not all(node and node.attributes.get_int("axis") == 1 for node in lookups):
        return None
    pairs = [inputs_of(value, "Gather", 2) for value in values]
    tables, indices = tuple(table for table, _ in pairs), {index for _, index in pairs}
    counts = [node for node in ancestors(tables) if node.op_type == "Range"]
    if len(indices) != 1 or len(counts) != 1 or [*map(number, counts[0].inputs[::2])] != [0, 1]:
        return None
    return tables, counts[0].outputs[0], indices.pop()
