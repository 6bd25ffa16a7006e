"""The operators of the `te_softmax` ONNX domain. csrc/bindings registers their kernels."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from onnx_ops.graph.builder import BOOL, Attribute, Attributes, Graph, Value
from onnx_ops.ops import attention, softmax
from onnx_ops.ops.masks import UNBOUNDED

DOMAIN = "te_softmax"
VERSION = 1
OLDEST_OPSET = 14
OLDEST_FUSED_OPSET = 15  # function bodies need CastLike


@dataclass(frozen=True)
class Operator:
    base_name: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    neutral: Attributes  # every attribute, with the value that switches it off
    lower: Callable[[Graph, Mapping[str, Value], Attributes], list[Value]]
    takes_mask: bool = True
    takes_bias: bool = True

    def name(self, masked: bool, biased: bool) -> str:
        """One function body cannot serve an input both present and absent, so names differ."""
        return "Masked" * masked + "Biased" * biased + self.base_name

    def input_names(self, masked: bool, biased: bool) -> tuple[str, ...]:
        return self.inputs + ("mask",) * masked + ("bias",) * biased

    def emit(
        self, g: Graph, inputs: Mapping[str, Value | None], attributes: Attributes, *, fused: bool
    ) -> Sequence[Value]:
        """Adds this operator to a graph, as one node or as standard operators."""
        given = {name: value for name, value in inputs.items() if value is not None}
        attributes = {**self.neutral, **attributes}
        if not fused:
            return self.lower(g, given, attributes)
        variant = "mask" in given, "bias" in given
        if "mask" in given:
            given["mask"] = g.cast(given["mask"], BOOL)
        ordered = [given[name] for name in self.input_names(*variant)]
        return g.node(
            self.name(*variant), ordered, attributes, domain=DOMAIN, outputs=len(self.outputs)
        )


_BAND: dict[str, Attribute] = {"window_left": UNBOUNDED, "window_right": UNBOUNDED, "top_left": 0}
_SCORE: dict[str, Attribute] = {"scale": 1.0, "default_scale": 0, "softcap": 0.0}
_LAYOUT: dict[str, Attribute] = {"perm": attention.HEADS_FIRST}

SOFTMAX = Operator("Softmax", ("scores",), ("out",), {"scale": 1.0, **_BAND}, softmax.softmax)
PACKED_SOFTMAX = Operator(
    "PackedSoftmax",
    ("scores", "seqlens"),
    ("out",),
    {"scale": 1.0, "heads": 1},
    softmax.packed_softmax,
    takes_mask=False,
)
ATTENTION = Operator(
    "Attention", ("q", "k", "v"), ("out",), {**_SCORE, **_LAYOUT, **_BAND}, attention.attention
)
CACHED_ATTENTION = Operator(
    "CachedAttention",
    ("q", "k", "v", "k_cache", "v_cache", "lengths"),
    ("out", "k_present", "v_present"),
    {**_SCORE, **_LAYOUT, "window_left": UNBOUNDED},
    attention.cached_attention,
)
STACKED_CACHED_ATTENTION = Operator(
    "StackedCachedAttention",
    ("qkv", *CACHED_ATTENTION.inputs[3:]),
    CACHED_ATTENTION.outputs,
    {**_SCORE, "window_left": UNBOUNDED},
    attention.stacked_cached_attention,
)
PACKED_ATTENTION = Operator(
    "PackedAttention",
    ("q", "k", "v", "cu_seqlens_q", "cu_seqlens_k"),
    ("out",),
    {**_SCORE, "window_left": UNBOUNDED, "window_right": UNBOUNDED},
    attention.packed_attention,
    takes_mask=False,
    takes_bias=False,
)

# Node type -> (operator, masked, biased)
VARIANTS = {
    operator.name(masked, biased): (operator, masked, biased)
    for operator in (
        SOFTMAX,
        PACKED_SOFTMAX,
        ATTENTION,
        PACKED_ATTENTION,
        CACHED_ATTENTION,
        STACKED_CACHED_ATTENTION,
    )
    for masked in (False, True)[: 1 + operator.takes_mask]
    for biased in (False, True)[: 1 + operator.takes_bias]
}
