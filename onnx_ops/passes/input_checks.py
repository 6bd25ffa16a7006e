"""Makes an exported model fail on inputs that it would answer wrongly, with standard operators.

ONNX has no assertion. A check is a node that cannot run unless all is well, and its name, which
ONNX Runtime puts in the error, says what was expected.
"""

from collections import Counter
from collections.abc import Sequence

import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from onnx_ops.graph.builder import FLOAT, INT64, IrGraph, Value
from onnx_ops.graph.patterns import inputs_of, producer

_LOOKUP = "lookup_check"  # starts the names of the values that `check_lookups` adds
_UNBOUNDED = 2**31 - 1


class _Checks(IrGraph):
    """Adds nodes to a finished graph."""

    def __init__(self, model: ir.Model, prefix: str) -> None:
        super().__init__([], model.opset_imports[""])
        self._graph, self._prefix = model.graph, prefix

    def require(self, value: Value, shape: Value, expected: str) -> Value:
        """`value`, unless `shape` has another number of elements.

        That must come from shapes alone, which stay on the host. A Reshape moves no data.
        """
        checked = self.op("Reshape", value, shape, allowzero=1)
        checked.producer().name = expected
        return checked

    def redirect(self, old: Value, new: Value, keeping: Sequence[ir.Node] = ()) -> None:
        """The graph's own nodes read `new` from now on."""
        new.type, new.shape = old.type, old.shape
        for node, index in old.uses():
            if node.graph is not None and node not in keeping:
                node.replace_input_with(index, new)

    def finish(self) -> None:
        for number, node in enumerate(self._nodes):
            node.outputs[0].name = f"{self._prefix}.{number}"
        self._graph.extend(self._nodes)
        taken = Counter[str | None]()
        for node in self._graph:  # a model may look one input up in several tables
            taken[name := node.name] += 1
            node.name = name if taken[name] == 1 else f"{name} ({taken[name]})"
        self._graph.sort()


def _range_of(name: str, count: int) -> str:
    return f"{name} must be from 0 to {count - 1}"


def _table_of(node: ir.Node) -> Value:
    table = inputs_of(node.outputs[0], "Gather", 1)[0]
    return table if table is not None and table.is_initializer() else None


def _name_lookups(index: Value) -> list[ir.Node]:
    """The nodes that look an input up in a table. On the CPU they refuse too large an index.

    They must go on reading the input itself. If a node stands between, the CPU provider widens a
    float16 table to float32, in some models at every run.
    """
    lookups = []
    for node in index.consumers():
        if (table := _table_of(node)) is not None:
            node.name = f"{_range_of(index.name, table.shape[0])} (rows of {table.name})"
            lookups.append(node)
    return lookups


def check_encoder(
    model: ir.Model,
    counts: dict[str, int],
    max_positions: int,
    unnumbered: int | None,
    padding: str = "anywhere",
) -> None:
    """Checks the shapes, and the values of the tokens that the graph keeps.

    The graph's first NonZero must be the one that finds those tokens, in the flattened batch. The
    embeddings do not wait for it, so on CUDA the checks are launched while they run. CUDA's Gather
    reads zeros for an index that is out of range.

    Args:
        counts: how many values `input_ids`, and `token_type_ids` if it is an input, may take.
        unnumbered: the id that takes no position, if the model has one.
        padding: where it may be, as in the manifest.
    """
    g, inputs = _Checks(model, "input_check"), {str(v.name): v for v in model.graph.inputs}
    ids, checked = inputs["input_ids"], dict(inputs)
    shape, too_long = g.op("Shape", ids), f"a sequence must have at most {max_positions} tokens"
    for name in [name for name in inputs if name != "input_ids"]:
        own = g.op("Shape", inputs[name])
        grown = g.op("Add", own, g.op("Abs", g.op("Sub", own, shape)))
        checked[name] = g.require(inputs[name], grown, f"{name} must have the shape of input_ids")
    ranges = [(checked[name], count, _range_of(name, count)) for name, count in counts.items()]
    if unnumbered is None:
        cut = g.op("Min", shape, g.constant([_UNBOUNDED, max_positions]))
        checked["input_ids"] = g.require(ids, cut, f"{too_long}, padding included")
    else:
        numbered = g.op("Not", g.op("Equal", ids, g.constant(unnumbered)))
        positions = g.op("CumSum", g.cast(numbered, INT64), g.constant(1))
        ranges.append((positions, max_positions + 1, too_long))
        for node in model.graph:
            if (table := _table_of(node)) is not None and "position" in str(table.name):
                node.name = f"{too_long} (rows of {table.name})"

    if padding != "anywhere":
        ranges.append(_padding_range(g, checked["attention_mask"], padding))

    _search_for_faults_too(g, next(n for n in model.graph if n.op_type == "NonZero"), ranges)
    for name, value in inputs.items():
        lookups = _name_lookups(value)
        g.redirect(value, checked[name], keeping=lookups)
        for node in lookups if value is not ids else []:
            # This changes nothing, but makes the check fail before a sum of embeddings can.
            rows, width = node.outputs[0], g.constant([_table_of(node).shape[1]])
            after_check = g.op("Concat", g.op("Shape", checked[name]), width, axis=0)
            g.redirect(rows, g.op("Reshape", rows, after_check, allowzero=1))
    g.finish()


def _padding_range(g: _Checks, mask: Value, padding: str) -> tuple[Value, int, str]:
    """Counts the padding before each token, or only that which follows a real token."""
    is_padding, axis = g.op("Equal", mask, g.constant(0)), g.constant(1)
    if padding == "ends":
        real_before = g.op("CumSum", g.cast(g.op("Not", is_padding), INT64), axis)
        is_padding = g.op("And", is_padding, g.op("Greater", real_before, g.constant(0)))
    place = "at the ends of a sequence" if padding == "ends" else "on the right"
    return g.op("CumSum", g.cast(is_padding, INT64), axis), 1, f"padding must be {place}"


def _search_for_faults_too(
    g: _Checks, search: ir.Node, ranges: Sequence[tuple[Value, int, str]]
) -> None:
    """Makes the run fail after the NonZero, with the message of the first range that is broken.

    Only a shape can fail a run on CUDA, and the one shape that depends on values is that of the
    NonZero's result. So rows of flags join its input, each as long as the batch, and all set if
    their range is broken. A range has more rows than all the later ones together, and a fault is in
    a kept token, so the count tells which is the first.

    Args:
        ranges: a tensor, how many values from 0 it may take, and the message.
    """
    kept, shares = g.cast(search.inputs[0], FLOAT), [2**n for n in reversed(range(len(ranges)))]
    # The first row makes room for the kept tokens. CUDA's Concat is quick only for equal parts.
    rows = [ranges[0], *(row for row, n in zip(ranges, shares, strict=True) for _ in range(n))]
    tensors, counts, _ = zip(*rows, strict=True)
    values = g.op("Reshape", g.op("Concat", *tensors, axis=0), g.constant([len(rows), -1]))
    is_good = g.op("Equal", g.op("Mod", values, g.constant([[n] for n in counts])), values)
    faults = g.op("ReduceSum", g.op("Where", is_good, g.real(0.0), kept), g.constant([1]))
    is_first = g.constant([[row == 0] for row in range(len(rows))], bool)
    flags = g.op("Where", is_first, kept, faults)
    search.replace_input_with(0, g.op("Reshape", flags, g.constant([-1])))
    found, count, size = search.outputs[0], g.op("Shape", search.outputs[0]), g.op("Shape", kept)
    for share, (_, _, message) in zip(shares, ranges, strict=True):
        most = size if share == 1 else g.op("Mul", size, g.constant(share))
        found = g.require(found, g.op("Min", count, most), message)
    g.redirect(search.outputs[0], found)


def check_lookups(model: ir.Model) -> None:
    """Checks a decoder's ids, and its positions if it has a table of them, within a CUDA graph.

    A bad index reads past the end of a table that holds a single 1, which fails on the CPU. CUDA
    cannot fail without a copy to the host. It reads 0, so the embedding, divided by that, ceases to
    be finite, and the sequence's logits are NaN.
    """
    g = _Checks(model, _LOOKUP)
    for index in model.graph.inputs:
        for node in _name_lookups(index):
            rows, table = node.outputs[0], _table_of(node)
            is_bad = g.op("Greater", index, g.constant(table.shape[0] - 1))
            if index.name == "input_ids":  # counting positions from a mask gives padding a -1
                is_bad = g.op("Or", is_bad, g.op("Less", index, g.constant(0)))
            one = g.op("Gather", g.constant([[1]], table.dtype.numpy()), g.cast(is_bad, INT64))
            one.producer().name = _range_of(str(index.name), table.shape[0])
            g.redirect(rows, g.op("Div", rows, one))
    g.finish()


def drop_lookup_checks(model: ir.Model) -> None:
    """For a caller that checks the ids and positions itself."""
    for node in model.graph:
        result = node.outputs[0]
        if str(result.name).startswith(_LOOKUP) and producer(result, "Div"):
            result.replace_all_uses_with(inputs_of(result, "Div", 1)[0])
    RemoveUnusedNodesPass()(model)
