"""The structs of csrc/include/te_softmax.h. A field takes the value of that name in a call."""

import struct
from operator import itemgetter

MAX_RANK = 8
TENSOR_BY_RANK = [
    struct.Struct("Pii" + f"{n}q{8 * (MAX_RANK - n)}x" * 2) for n in range(MAX_RANK + 1)
]
CONTEXT = struct.Struct("iiPPPP")

INT32, INT64, FLOAT = "i", "q", "f"
_ALIGN = "0q"  # every struct starts and ends on a multiple of 8 bytes
TENSOR = f"{_ALIGN}{TENSOR_BY_RANK[0].size}s"
_ZERO = {INT32: 0, INT64: 0, FLOAT: 0.0, TENSOR: None}


class Layout:
    """Fields in the header's order. `pick` finds them in a call, nested ones too, for `pack`."""

    def __init__(self, **fields: "str | Layout") -> None:
        self.fields, self.format = fields, _ALIGN
        self.kinds: dict[str, str] = {}
        for name, kind in fields.items():
            self.format += kind if isinstance(kind, str) else kind.format
            self.kinds |= {name: kind} if isinstance(kind, str) else kind.kinds
        self.format += _ALIGN
        self.blank = {name: _ZERO[kind] for name, kind in self.kinds.items()}
        self.tensors = [(i, n) for i, n in enumerate(self.kinds) if self.kinds[n] == TENSOR]
        self.pick, self.pack = itemgetter(*self.kinds), struct.Struct(self.format).pack

    def renamed(self, **names: str) -> "Layout":
        """The same struct, for calls that have other names for some fields."""
        return Layout(**{names.get(name, name): kind for name, kind in self.fields.items()})


def _tensors(names: str) -> dict[str, str]:
    return dict.fromkeys(names.split(), TENSOR)


_BAND = Layout(window_left=INT64, window_right=INT64, causal=INT32, top_left=INT32)
_SOFTMAX_OPTIONS = Layout(
    **_tensors("seqlens seed"),
    band=_BAND,
    heads=INT64,
    scale=FLOAT,
    dropout_p=FLOAT,
    seqlens_on_host=INT64,
)
SOFTMAX = Layout(
    **_tensors("scores mask bias out probabilities"),
    options=_SOFTMAX_OPTIONS,
    mask_hides=INT64,
    **_tensors("sinks sink_weights"),
)
SOFTMAX_BACKWARD = Layout(
    **_tensors("probabilities grad_out grad_scores grad_logits grad_key_bias"),
    options=_SOFTMAX_OPTIONS,
    **_tensors("sink_weights grad_sinks"),
)
ATTENTION = Layout(
    **_tensors("q k v k_cache v_cache lengths cu_seqlens_q cu_seqlens_k mask bias"),
    **_tensors("seed out log_sum_exp"),
    band=_BAND,
    scale=FLOAT,
    softcap=FLOAT,
    dropout_p=FLOAT,
    default_scale=INT32,
    **_tensors("sinks alibi_slopes page_table lse"),
    invariant=INT64,
    **_tensors("k_scales v_scales"),
    overlaps=INT64,
)
PAGED_ATTENTION = ATTENTION.renamed(k_cache="k_pages", v_cache="v_pages", cu_seqlens_q="cu_seqlens")
ATTENTION_BACKWARD = Layout(
    **_tensors("grad_out grad_q grad_k grad_v grad_bias"),
    forward=ATTENTION,
    deterministic=INT64,
    **_tensors("grad_lse grad_sinks"),
)
