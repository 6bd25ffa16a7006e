"""Attention over a packed batch whose cache lies in pages.

One call may hold a long prompt and many single tokens, so padding each sequence to the longest
would waste most of the scores. The lowering cuts the new tokens into blocks of the sequences' mean
length, which gives at most twice as many blocks as sequences. Each block gathers the keys it sees.
"""

import math

from onnx_ops.graph.builder import FLOAT, INT8, INT64, Attribute, Attributes, Graph, Value
from onnx_ops.ops.attention import SHARED, attend, output_shapes
from onnx_ops.ops.masks import LEFT, UNBOUNDED, all_of, band_around, reach
from onnx_ops.ops.packed_attention import packed_results
from onnx_ops.ops.packing import Padding, compress, longest_of, starts_and_lengths
from onnx_ops.ops.schema import Input, Inputs, Operator, Shape, Shapes

_INPUTS = (
    Input("q", "tokens heads size"),
    Input("k", "tokens key_heads size"),
    Input("v", "tokens key_heads value_size"),
    Input("k_pages", "pages key_heads page_size size", written=True),
    Input("v_pages", "pages key_heads page_size value_size", written=True),
    Input("page_table", "sequences entries"),
    Input("lengths", "sequences"),
    Input("cu_seqlens", "offsets"),
)
_SCALES = tuple(Input(f"{x}_scales", "pages key_heads page_size one", written=True) for x in "kv")
MOST_STEPS = 127  # in an 8-bit row, the largest element is so many times the scale


def _within(g: Graph, value: Value, first: Value, end: Value) -> Value:
    return g.op("And", g.op("Not", g.op("Less", value, first)), g.op("Less", value, end))


def _count(g: Graph, flags: Value) -> Value:
    return g.op("ReduceSum", g.op("Cast", flags, to=INT64), g.constant([-1]), keepdims=0)


def _first_key(g: Graph, position: Value, left: Attribute) -> Value:
    if left == UNBOUNDED:
        return g.op("Mul", position, g.constant(0))
    return g.op("Max", g.op("Sub", position, reach(g, left)), g.constant(0))


def _blocks(g: Graph, counts: Value) -> tuple[Value, Value]:
    """Each block's sequence, and how many of that sequence's new tokens come before it.

    The empty sequence that ends `counts` gets a block too.
    """
    zero, one = g.constant(0), g.constant(1)
    active = g.op("Max", _count(g, g.op("Greater", counts, zero)), one)
    rounded_up = g.op("Add", g.op("ReduceSum", counts, keepdims=0), g.op("Sub", active, one))
    size = g.op("Max", g.op("Div", rounded_up, active), one)
    before = g.op("Range", zero, longest_of(g, counts, at_least=1), size)
    real = g.op("Slice", counts, g.constant([0]), g.constant([-1]))
    is_block = g.op("Less", before, g.unsqueeze(g.op("Concat", real, g.constant([1]), axis=0), 1))
    sequence, before = (
        compress(g, g.op("Expand", grid, g.op("Shape", is_block)), is_block)
        for grid in (g.unsqueeze(g.count_to(g.length(counts, 0)), 1), before)
    )
    return sequence, before


class _Pages:
    """Where keys lie. The table gains a row for the empty last sequence, and is never empty."""

    def __init__(self, g: Graph, inputs: Inputs) -> None:
        self._g = g
        self._count, kv_heads, self._size = (g.length(inputs["k_pages"], axis) for axis in range(3))
        self._table = g.op("Pad", g.cast(inputs["page_table"], INT64), g.constant([0, 0, 1, 1]))
        self._heads = g.count_to(kv_heads)
        self.capacity = g.op("Mul", g.length(inputs["page_table"], 1), self._size)

    def hold(self, first: Value, end: Value) -> Value:
        """For each sequence, whether the table names a page for all these keys."""
        g = self._g
        entry = g.unsqueeze(g.op("Div", first, self._size), 1)
        pages = g.op("Div", g.op("Add", end, g.op("Sub", self._size, g.constant(1))), self._size)
        is_used = _within(g, g.count_to(g.length(self._table, 1)), entry, g.unsqueeze(pages, 1))
        is_bad = g.op("Not", _within(g, self._table, g.constant(0), self._count))
        return g.op("Equal", _count(g, g.op("And", is_used, is_bad)), g.constant(0))

    def read(self, pool: Value, places: Value) -> Value:
        """The rows at some `places`. On CUDA, ONNX Runtime has no GatherND for int8."""
        g, heads = self._g, self._g.length(self._heads, 0)
        page, head, slot = (g.op("Gather", places, g.constant(n), axis=-1) for n in range(3))
        row = g.op(
            "Add", g.op("Mul", g.op("Add", g.op("Mul", page, heads), head), self._size), slot
        )
        count = g.op("Mul", g.op("Mul", self._count, heads), self._size)
        return g.op("Gather", g.reshape(pool, count, g.length(pool, 3)), row)

    def places(self, sequences: Value, keys: Value, is_real: Value) -> Value:
        """`[blocks, keys, key heads, 3]`: page, head and slot. The first of each, if not real."""
        g, zero = self._g, self._g.constant(0)
        keys = g.op("Where", is_real, keys, zero)
        entry = g.op("Div", keys, self._size)
        page = g.op("GatherElements", g.op("Gather", self._table, sequences), entry, axis=1)
        page, slot = g.op("Where", is_real, page, zero), g.op("Mod", keys, self._size)
        page, head, slot = (
            g.op("Mul", g.unsqueeze(part, *axes), g.constant(unit))
            for part, axes, unit in (
                (page, (2, 3), (1, 0, 0)),
                (self._heads, (1,), (0, 1, 0)),
                (slot, (2, 3), (0, 0, 1)),
            )
        )
        return g.op("Add", g.op("Add", page, slot), head)


def _in_8_bits(g: Graph, rows: Value) -> tuple[Value, Value]:
    """The values, and each row's scale. A row that is not finite has a scale of NaN."""
    rows, zero, most = g.cast(rows, FLOAT), g.real(0.0), g.real(MOST_STEPS)
    zero_or_nan = g.op("ReduceSum", g.op("Sub", rows, rows), g.constant([-1]))
    scales = g.op("Add", g.op("Div", g.row_max(g.op("Abs", rows)), most), zero_or_nan)
    steps = g.op("Clip", g.op("Round", g.op("Div", rows, scales)), g.real(-MOST_STEPS), most)
    return g.op("Cast", g.op("Where", g.op("Greater", scales, zero), steps, zero), to=INT8), scales


def paged_attention(g: Graph, inputs: Inputs, attributes: Attributes) -> list[Value]:
    zero, left, tokens = g.constant(0), attributes["window_left"], g.length(inputs["q"], 0)
    pages = _Pages(g, inputs)

    # For each sequence
    starts, counts = starts_and_lengths(g, inputs["cu_seqlens"], tokens)
    lengths = g.op("Pad", g.cast(inputs["lengths"], INT64), g.constant([0, 1]))
    room = g.op("Sub", pages.capacity, counts)
    fits = _within(g, lengths, zero, g.op("Add", room, g.constant(1)))
    lengths = g.op("Where", fits, lengths, zero)
    has_pages = pages.hold(_first_key(g, lengths, left), g.op("Add", lengths, counts))

    # For each block, as a column
    sequence, before = _blocks(g, counts)
    blocks = Padding(g, g.op("Add", g.op("Gather", starts, sequence), before), tokens)
    is_good = g.unsqueeze(g.op("Gather", g.op("And", fits, has_pages), sequence), 1)
    position = g.unsqueeze(g.op("Add", g.op("Gather", lengths, sequence), before), 1)
    first = _first_key(g, position, left)
    seen = g.op("Where", is_good, g.op("Sub", g.op("Add", position, blocks.lengths), first), zero)

    positions = g.op("Add", position, blocks.positions)
    is_written = g.op("And", blocks.is_real, is_good)
    targets = compress(g, pages.places(sequence, positions, is_written), is_written, kept_axes=2)
    sources = compress(g, blocks.tokens, is_written)
    new = {f"{x}_pages": g.op("Gather", inputs[x], sources) for x in "kv"}
    for x in "kv" if "k_scales" in inputs else ():
        new[f"{x}_pages"], new[f"{x}_scales"] = _in_8_bits(g, new[f"{x}_pages"])
    presents = [g.op("ScatterND", inputs[name], targets, rows) for name, rows in new.items()]

    columns = g.count_to(longest_of(g, g.op("Reshape", seen, g.constant([-1])), at_least=1))
    is_key = g.op("Less", columns, seen)
    places = pages.places(sequence, g.op("Add", first, columns), is_key)
    places = g.op("Transpose", places, perm=(0, 2, 1, 3))
    k, v, *scales = (g.cast(pages.read(present, places), FLOAT) for present in presents)
    if scales:
        k, v = g.op("Mul", k, scales[0]), g.op("Mul", v, scales[1])
    v = g.op("Where", g.unsqueeze(is_key, 1, 3), v, g.real(0.0))  # 0 times a stale NaN is NaN

    q, positions = blocks.pad(g.cast(inputs["q"], FLOAT)), g.op("Sub", positions, first)
    positions = g.unsqueeze(positions, 1, 3)
    visible = all_of(g, g.unsqueeze(is_key, 1, 2), band_around(g, positions, columns, left, 0))
    results = attend(g, q, k, v, lambda _: visible, lambda: positions, inputs, attributes)
    results = [g.op("Where", g.unsqueeze(is_good, 2, 3), t, g.real(math.nan)) for t in results]
    out, *lse = packed_results(g, blocks, results, inputs)
    return [out, *presents, *lse]


def _shapes(shapes: Shapes) -> list[Shape]:
    written = [a.name for a in (*_INPUTS, *_SCALES) if a.written and a.name in shapes]
    return [*output_shapes(shapes), *(shapes[name] for name in written)]


_OUTPUTS = ("out", "k_present", "v_present")
PAGED_ATTENTION = Operator(
    "PagedAttention", (*_INPUTS, LEFT, *SHARED), paged_attention, _shapes, _OUTPUTS
)
QUANTISED_PAGED_ATTENTION = Operator(
    "QuantisedPagedAttention",
    (*_INPUTS, *_SCALES, LEFT, *SHARED),
    paged_attention,
    _shapes,
    (*_OUTPUTS, "k_scales_present", "v_scales_present"),
)
