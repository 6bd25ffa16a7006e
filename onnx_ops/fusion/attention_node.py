"""ONNX's Attention operator, opsets 23 to 25."""

import math
from collections.abc import Sequence

import onnx
import onnx_ir as ir

from onnx_ops.fusion.rule import Rule, require
from onnx_ops.graph.builder import BOOL, Attribute, Graph, Value
from onnx_ops.graph.patterns import inputs_of
from onnx_ops.ops.attention import HEADS_FIRST, TOKENS_FIRST
from onnx_ops.ops.masks import UNBOUNDED, all_of, band_around
from onnx_ops.ops.table import ATTENTION
from onnx_ops.passes.shapes import same

_VERSIONS = (23, 24, 25)


class AttentionNode(Rule):
    def subject(self, root: ir.Node) -> ir.Node | None:
        return root if (root.domain, root.op_type) == ("", "Attention") else None

    def plan(self, root: ir.Node) -> ir.Node:
        q, k, v, mask, past_k, past_v, counts = inputs_of(root.outputs[0], "Attention", 7)
        version = onnx.defs.get_schema("Attention", self.opset).since_version
        is_known = version in _VERSIONS and self.opset <= onnx.defs.onnx_opset_version()
        require(is_known, f"opset {self.opset} is too new")
        require(len(root.outputs) < 4, "it also gives out its scores")
        require((past_k is None) == (past_v is None), "it has only one of its two pasts")
        require(past_k is None or counts is None, "it has both a past and nonpad_kv_seqlen")
        precision = root.attributes.get_int("softmax_precision")
        require(precision != ir.DataType.DOUBLE, "it asks for a float64 softmax")
        require(root.attributes.get_float("scale", 1.0) >= 0, "its scale is negative")
        shapes = [self.shapes.of(value) for value in (q, k, v)]
        ranks = {len(shape) for shape in shapes}
        require(ranks in ({3}, {4}), "the ranks of q, k and v are not known")
        heads = [root.attributes.get_int(f"{name}_num_heads", 0) for name in ("q", "kv", "kv")]
        require(len(shapes[0]) == 4 or min(heads) > 0, "it does not say how many heads it has")
        sizes = [
            shape[-1] // n if len(shape) == 3 and isinstance(shape[-1], int) else shape[-1]
            for shape, n in zip(shapes, heads, strict=True)
        ]
        self.require_supported((q, k, v), sizes)
        if mask is not None:
            dtype, shape = self.shapes.dtype(mask), self.shapes.of(mask)
            require(dtype is not None and shape, "its mask's type or rank is not known")
            require(dtype is not None and not dtype.is_integer(), "its mask is an integer")
        return root

    def build(self, g: Graph, plan: ir.Node) -> Sequence[Value]:
        q, k, v, mask, past_k, past_v, counts = inputs_of(plan.outputs[0], "Attention", 7)
        is_merged = len(self.shapes.of(q)) == 3
        queries, new_keys = (self.shapes.of(x)[-2] for x in (q, k))
        if is_merged:
            heads = (plan.attributes.get_int(f"{n}_num_heads", 0) for n in ("q", "kv", "kv"))
            q, k, v = (self._split(g, x, n) for x, n in zip((q, k, v), heads, strict=True))
        tokens_first = is_merged and past_k is None and len(plan.outputs) == 1
        if is_merged and not tokens_first:
            q, k, v = (g.op("Transpose", x, perm=TOKENS_FIRST) for x in (q, k, v))
        if past_k is not None:
            k, v = g.op("Concat", past_k, k, axis=2), g.op("Concat", past_v, v, axis=2)
        axis = 1 if tokens_first else 2
        key_count = g.length(k, axis)

        tensors = {"q": q, "k": k, "v": v, "mask": None}
        if mask is not None:
            kind = "mask" if self.shapes.dtype(mask) == BOOL else "bias"
            is_whole = past_k is None and same(self.shapes.of(mask)[-1:], [new_keys])
            tensors[kind] = mask if is_whole else self._padded(g, mask, key_count)
        left = plan.attributes.get_int("left_window_size", UNBOUNDED)
        right = plan.attributes.get_int("right_window_size", UNBOUNDED)
        right = 0 if plan.attributes.get_int("is_causal", 0) else right

        # The first query's position is 0, the past's length, or a sequence's keys less the queries.
        # Our band starts at 0 or ends at the last key; any other becomes a mask.
        attributes: dict[str, Attribute] = {"perm": TOKENS_FIRST if tokens_first else HEADS_FIRST}
        if counts is None and (past_k is None or same([queries], [new_keys])):
            attributes |= {"window_left": left, "window_right": right}
            attributes["top_left"] = int(past_k is None)
        else:
            keys, query_count, is_real = g.count_to(key_count), g.length(q, axis), None
            if counts is None:
                first = g.length(past_k, 2)
            else:
                counts = g.unsqueeze(counts, 1, 2, 3)
                first, is_real = g.op("Sub", counts, query_count), g.op("Less", keys, counts)
            positions = g.op("Add", first, g.unsqueeze(g.count_to(query_count), 1))
            band = band_around(g, positions, keys, left, right)
            tensors["mask"] = all_of(g, tensors["mask"], is_real, band)

        scale = plan.attributes.get_float("scale")
        attributes |= {"default_scale": 1} if scale is None else {"scale": scale}
        attributes["softcap"] = max(plan.attributes.get_float("softcap", 0.0), 0.0)
        (out,) = ATTENTION.emit(g, tensors, attributes, fused=True)
        if is_merged:
            out = out if tokens_first else g.op("Transpose", out, perm=TOKENS_FIRST)
            width = g.size(plan.outputs[0], 2) or -1
            out = g.op("Reshape", out, g.constant([0, 0, width]))
        return [out, *(g.op("Identity", x) for x in (k, v)[: len(plan.outputs) - 1])]

    def _split(self, g: Graph, merged: Value, heads: int) -> Value:
        width = g.size(merged, 2)
        return g.op("Reshape", merged, g.constant([0, 0, heads, width // heads if width else -1]))

    def _padded(self, g: Graph, mask: Value, keys: Value) -> Value:
        """A mask with too few keys hides the rest, even if it has one."""
        missing = g.unsqueeze(g.op("Sub", keys, g.length(mask, -1)), 0)
        pads = g.op("Concat", g.constant([0]), missing, axis=0)
        is_bool = g.dtype(mask) == BOOL
        hidden = g.constant(False, bool) if is_bool else g.cast_like(g.real(-math.inf), mask)
        return g.op("Pad", mask, pads, hidden, g.constant([-1]))
