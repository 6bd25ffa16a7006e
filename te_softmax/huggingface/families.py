"""The few lines that some families need before they are traced. Most need none.

Each entry is for the layers of one class, and changes a layer of the export's own copy. The proof
compares the result with the model as it was before.
"""

import copy
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from te_softmax import functional
from te_softmax.huggingface.attention import attend

Helper = Callable[[Any], torch.nn.Module | None]  # which may give a layer to put in its place
_HELPERS: dict[str, Helper] = {}


def _for(*classes: str) -> Callable[[Helper], Helper]:
    def register(helper: Helper) -> Helper:
        _HELPERS.update(dict.fromkeys(classes, helper))
        return helper

    return register


def prepare(model: Any) -> None:
    for name, layer in list(model.named_modules()):
        if (helper := _HELPERS.get(type(layer).__name__)) and (new := helper(layer)) is not None:
            model.set_submodule(name, new)


def _source(layer: Any) -> Any:
    return sys.modules[type(layer).__module__]


# Attention code of the model's own, in place of which ours is called


@_for("BloomAttention")
def _bloom(layer: Any) -> None:
    alibi = _source(layer).build_alibi_tensor(torch.ones(1, 2), layer.num_heads, torch.float32)
    slopes = alibi[:, 0, 1].clone()

    def forward(hidden_states: Tensor, residual: Tensor, *_: Any, **__: Any) -> tuple[Tensor, None]:
        q, k, v = layer._reshape(layer.query_key_value(hidden_states))
        out: Any = functional.attention(q, k, v, causal=True, alibi_slopes=slopes)
        return layer.dense(out.transpose(1, 2).flatten(2)) + residual, None

    layer.forward = forward


@_for("FalconAttention")
def _falcon(layer: Any) -> None:
    def forward(hidden_states: Tensor, position_embeddings: Any, **_: Any) -> tuple[Tensor, None]:
        parts = layer._split_heads(layer.query_key_value(hidden_states))
        q, k, v = (part.transpose(1, 2) for part in parts)
        step = layer.num_heads // layer.num_kv_heads if layer.new_decoder_architecture else 1
        k, v = k[:, ::step], v[:, ::step]  # it repeats its shared heads
        q, k = _source(layer).apply_rotary_pos_emb(q, k, *position_embeddings)
        out: Any = functional.attention(q, k, v, causal=True)
        return layer.dense(out.transpose(1, 2).flatten(2)), None

    if hasattr(layer, "_split_heads"):  # later versions call the attention interface
        layer.forward = forward


@_for("GPTJAttention", "CodeGenAttention")
def _gptj(layer: Any) -> None:
    def attn(q: Tensor, k: Tensor, v: Tensor, *_: Any) -> tuple[Any, None]:
        return functional.attention(q.to(v.dtype), k.to(v.dtype), v, causal=True), None

    layer._attn = attn


@_for("MPNetSelfAttention")
def _mpnet(layer: Any) -> None:
    def forward(x: Tensor, mask: Tensor, position_bias: Tensor, **_: Any) -> tuple[Tensor]:
        shape = *x.shape[:2], layer.num_attention_heads, layer.attention_head_size
        q, k, v = (part(x).view(shape).transpose(1, 2) for part in (layer.q, layer.k, layer.v))
        return (layer.o(attend(layer, q, k, v, mask, position_bias=position_bias)[0].flatten(2)),)

    layer.forward = forward


@_for("MPNetEncoder")
def _mpnet_bias(layer: Any) -> None:
    """One bias for the batch. Its buckets are looked up, as a logarithm's last bit moves them."""
    most = layer.config.max_position_embeddings
    buckets = layer.relative_position_bucket(torch.arange(-most, most + 1))
    compute = layer.compute_position_bias
    layer.relative_position_bucket = lambda offsets, **_: buckets[offsets.clamp(-most, most) + most]
    layer.compute_position_bias = lambda x: compute(x[:1])


# Layers that export with more nodes or passes than they need


@_for("Conv1D")
def _linear(layer: Any) -> torch.nn.Module:
    linear = torch.nn.Linear(layer.nx, layer.nf, device="meta")
    linear.weight, linear.bias = torch.nn.Parameter(layer.weight.T), layer.bias
    return linear


@_for("NewGELUActivation", "FastGELUActivation", "GELUTanh", "PytorchGELUTanh", "BloomGelu")
def _gelu(_: Any) -> torch.nn.Module:
    return torch.nn.GELU(approximate="tanh")


@torch.no_grad()
def _fold_biases(key: Any, value: Any, out: Any) -> None:
    """Saves two passes over memory in each layer of an encoder without rotary positions.

    The keys' bias adds the same to all scores of a row, which softmax ignores. The weights add up
    to 1, so the values' bias comes out whole, and can join that of the projection after it.
    """
    shifted = out.bias.double() + out.weight.double() @ value.bias.double()
    out.bias = torch.nn.Parameter(shifted.to(out.bias.dtype))
    key.bias = value.bias = None


@_for(*(f"{name}Attention" for name in ("Bert", "Roberta", "XLMRoberta", "Camembert", "Electra")))
def _bert(layer: Any) -> None:
    _fold_biases(layer.self.key, layer.self.value, layer.output.dense)


@_for("DistilBertSelfAttention")
def _distilbert(layer: Any) -> None:
    _fold_biases(layer.k_lin, layer.v_lin, layer.out_lin)


class _LongRope(torch.nn.Module):
    """Both sets of frequencies. A token's position chooses, as `Manifest.position_shift` says."""

    def __init__(self, rotary: Any, short_context: int, max_positions: int) -> None:
        super().__init__()
        self.short_context, self.max_positions = short_context, max_positions
        self.short, self.long = copy.deepcopy(rotary), copy.deepcopy(rotary)
        for own, position in ((self.short, 0), (self.long, short_context)):
            own(torch.zeros(1), torch.tensor([[position]]))  # which sets its frequencies
            own.rope_type = "default"

    def forward(self, x: Tensor, position_ids: Tensor) -> tuple[Tensor, ...]:
        is_long = (position_ids >= self.short_context)[..., None]
        positions = position_ids % self.max_positions
        pairs = zip(self.long(x.float(), positions), self.short(x.float(), positions), strict=True)
        return tuple(torch.where(is_long, *pair).to(x.dtype) for pair in pairs)


def split_longrope(model: Any, short_context: int, max_positions: int) -> None:
    for name, layer in list(model.named_modules()):
        if getattr(layer, "rope_type", None) == "longrope":
            model.set_submodule(name, _LongRope(layer, short_context, max_positions))
