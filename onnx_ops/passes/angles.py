"""Works out a graph's rotary angles at every position."""

import functools

import numpy as np
import numpy.typing as npt
import onnx_ir as ir
import onnxruntime as ort

Floats = npt.NDArray[np.float32]


class Angles:
    def __init__(self, model: ir.Model, max_positions: int) -> None:
        self._model, self._count = model, max_positions
        self.positions = next((v for v in model.graph.inputs if v.name == "position_ids"), None)
        self._tables: list[Floats] = []
        self.table = functools.cache(self._table)

    def _table(self, values: tuple[ir.Value, ...], interleaved: bool) -> Floats | None:
        """A row for each position, with one of each pair of the elements of each value.

        None unless the values follow from the position alone, and each pair is equal. Tables that
        are equal are one object.
        """
        if self.positions is None:
            return None
        parts = [np.empty((self._count, 0), np.float32)]
        for value in values:
            if (rows := self._rows(self.positions, value)) is None:
                return None
            first, second = (rows[:, ::2], rows[:, 1::2]) if interleaved else np.hsplit(rows, 2)
            if not np.allclose(first, second, rtol=0, atol=1e-6):
                return None
            parts.append(first)
        table = np.hstack(parts)
        for known in self._tables:
            if np.array_equal(known, table):
                return known
        self._tables.append(table)
        return table

    def _rows(self, positions: ir.Value, value: ir.Value) -> Floats | None:
        try:
            graph = ir.convenience.extract(self._model.graph, [positions], [value])
        except ValueError:
            return None
        graph.append(widen := ir.node("Cast", list(graph.outputs), {"to": ir.DataType.FLOAT}))
        graph.outputs[0] = widen.outputs[0]
        part = ir.to_proto(ir.Model(graph, ir_version=self._model.ir_version)).SerializeToString()
        options = ort.SessionOptions()
        options.log_severity_level, options.intra_op_num_threads = 3, 1
        session = ort.InferenceSession(part, options, providers=["CPUExecutionProvider"])
        (rows,) = session.run(None, {positions.name: np.arange(self._count)[None]})
        return rows.reshape(self._count, -1)
