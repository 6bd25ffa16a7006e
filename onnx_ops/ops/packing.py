"""Moving between packed tensors and padded ones."""

from onnx_ops.graph.builder import INT64, Graph, Value


def longest_of(g: Graph, lengths: Value, at_least: int = 0) -> Value:
    return g.op("ReduceMax", g.op("Concat", lengths, g.constant([at_least]), axis=0), keepdims=0)


def true_places(g: Graph, keep: Value) -> Value:
    """The flat indices at which `keep` is true."""
    return g.squeeze(g.op("NonZero", g.op("Reshape", keep, g.constant([-1]))), 0)


def compress(g: Graph, grid: Value, keep: Value, kept_axes: int = 0) -> Value:
    """`keep` has the shape of `grid` without its last `kept_axes`.

    Compress itself fails on an empty tensor in ONNX Runtime's CUDA provider.
    """
    shape = g.constant([-1])
    if kept_axes:
        shape = g.shape(g.op("Size", keep), *(g.length(grid, a) for a in range(-kept_axes, 0)))
    return g.op("Gather", g.op("Reshape", grid, shape), true_places(g, keep))


def starts_and_lengths(g: Graph, offsets: Value, tokens: Value) -> tuple[Value, Value]:
    """Of each sequence, and of an empty one at the end. Bad offsets are an error."""
    starts = g.cast(offsets, INT64)
    later, last = (g.op("Slice", starts, g.constant([i]), g.constant([2**62])) for i in (1, -1))
    lengths = g.op("Sub", g.op("Concat", later, last, axis=0), starts)
    # No gap in 0, offsets..., tokens is negative, and the first is 0, or the Reshape fails.
    first = g.op("Gather", starts, g.constant([0]))
    excess = [g.op("Abs", first), g.op("Neg", lengths), g.op("Sub", last, tokens)]
    is_bad = g.op("Greater", longest_of(g, g.op("Concat", *excess, axis=0)), g.constant(0))
    count = g.op("Add", g.length(starts, 0), g.op("Cast", is_bad, to=INT64))
    return starts, g.reshape(lengths, count)


class Padding:
    """The `[batch, longest]` grid of the sequences that offsets cut `[tokens, heads, size]` into.

    It has an empty sequence at the end and at least one column, so that no axis is ever empty.
    """

    def __init__(self, g: Graph, offsets: Value, tokens: Value) -> None:
        self._g, self._count = g, tokens
        starts, lengths = starts_and_lengths(g, offsets, tokens)
        self.lengths = g.unsqueeze(lengths, 1)
        self.positions = g.count_to(longest_of(g, lengths, at_least=1))
        self.is_real = g.op("Less", self.positions, self.lengths)
        self.tokens = g.op("Add", g.unsqueeze(starts, 1), self.positions)

    def pad(self, packed: Value) -> Value:
        """`[batch, heads, longest, size]`. Padding is zeros, whatever other tokens hold."""
        g = self._g
        with_zeros = g.op("Pad", packed, g.constant([0, 0, 0, 1, 0, 0]))
        index = g.op("Where", self.is_real, self.tokens, g.constant(-1))
        return g.op("Transpose", g.op("Gather", with_zeros, index), perm=(0, 2, 1, 3))

    def pack(self, padded: Value, fill: Value | None = None) -> Value:
        """The reverse. After the last sequence come zeros, or `fill` as `[heads, size]`."""
        g = self._g
        batch, heads, longest, size = (g.length(padded, axis) for axis in range(4))
        tokens_first = g.op("Transpose", padded, perm=(0, 2, 1, 3))
        rows = g.reshape(tokens_first, g.op("Mul", batch, longest), heads, size)
        real = g.op("Gather", rows, true_places(g, self.is_real))
        tail = g.shape(g.op("Sub", self._count, g.length(real, 0)), heads, size)
        tail = g.op("ConstantOfShape", tail)
        return g.op("Concat", real, tail if fill is None else g.op("Add", tail, fill), axis=0)
