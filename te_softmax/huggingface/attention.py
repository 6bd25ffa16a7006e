"""Our attention, in the forms that transformers calls."""

import sys
from collections.abc import Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface

from te_softmax import functional
from te_softmax.huggingface import keywords, masks, own_attention
from te_softmax.huggingface.masks import make_mask

NAME = "te_softmax"
CACHED_NAME, PACKED_NAME = "te_softmax_cached", "te_softmax_packed"


def _says_causal(module: torch.nn.Module, is_causal: bool | None) -> bool:
    """For a call that brings no mask."""
    if is_causal is not None:
        return bool(is_causal)
    if not getattr(module, "is_causal", False):
        return False
    # Eager attention never reads the flag, so it can be wrong in a model that has no other kind.
    source = type(module).__module__
    return not source.startswith("transformers.models.") or any(
        isinstance(model, type) and getattr(model, "_supports_sdpa", False)
        for model in vars(sys.modules[source]).values()
    )


def _window(sliding_window: int | None) -> tuple[int, int] | None:
    """transformers counts the query's own position. Causality cuts the right side off."""
    return None if sliding_window is None else (sliding_window - 1, sliding_window - 1)


def _selected(indices: Tensor, keys: int) -> Tensor:
    """`[batch, queries, count]` key numbers as a mask. One that is out of range selects nothing."""
    slots = torch.where((indices >= 0) & (indices < keys), indices, keys).long()
    nothing = slots.new_zeros((*slots.shape[:-1], keys + 1), dtype=torch.bool)
    selected = nothing.scatter(-1, slots, True)[..., :keys]
    return selected[:, None] if selected.dim() == 3 else selected


def _check_offsets(query: Tensor, mask: Tensor | None, **offsets: Tensor | None) -> None:
    """Offsets are harmless beside a mask that has a row for each query, and so can say the same."""
    if mask is not None and mask.shape[-2] == query.shape[2]:
        return
    for name, ends in offsets.items():
        if ends is not None and ends.numel() - 1 > query.shape[0]:
            raise NotImplementedError(
                f"{name} packs several sequences into one row, but the model's mask lets them see "
                "each other. Pass position_ids that start again with each, use_cache=False and no "
                "attention_mask"
            )


def attend(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    softcap: float | None = None,
    position_bias: Tensor | None = None,
    *,
    sliding_window: int | None = None,
    indices: Tensor | None = None,
    cu_seq_lens_q: Tensor | None = None,
    cu_seq_lens_k: Tensor | None = None,
    **rest: Any,
) -> tuple[Tensor, None]:
    """As in eager attention, a mask of four axes says all there is of causality and windows."""
    keywords.refuse_unknown(module, rest)
    mask, bias, causal, window = None, None, False, None
    if (rule := masks.rule_of(attention_mask)) is not None:
        mask, causal = rule
    elif attention_mask is None or attention_mask.dim() == 2:
        mask = None if attention_mask is None else attention_mask[:, None, None, :]
        causal, window = _says_causal(module, is_causal), _window(sliding_window)
    else:
        mask = masks.plain(attention_mask)
    _check_offsets(query, mask, cu_seq_lens_q=cu_seq_lens_q, cu_seq_lens_k=cu_seq_lens_k)
    if mask is not None and mask.is_floating_point():
        mask, bias = None, mask
    if position_bias is not None:
        bias = position_bias if bias is None else bias + position_bias
    if indices is not None:
        selected = _selected(indices, key.shape[2])
        mask = selected if mask is None else selected & mask.bool()
    out = functional.attention(
        query,
        key,
        value,
        mask,
        scale=scaling,
        bias=bias,
        causal=causal,
        window=window,
        softcap=softcap,
        dropout_p=dropout,
    )
    return out.transpose(1, 2).contiguous(), None


@dataclass
class Caches:
    """Each layer's key and value cache in turn, and how many slots of them are filled."""

    tensors: Sequence[Tensor]
    lengths: Tensor


# transformers' own caches concatenate before attention is called, so ours go round them.
CACHES: ContextVar[Caches] = ContextVar("te_softmax_caches")


def attend_cached(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor,
    scaling: float | None = None,
    sliding_window: int | None = None,
    *,
    dropout: float = 0.0,
    is_causal: bool | None = None,
    softcap: float | None = None,
    **rest: Any,
) -> tuple[Tensor, None]:
    if dropout:
        rest["dropout"] = dropout
    if is_causal is not None and not is_causal:
        rest["is_causal"] = is_causal
    keywords.refuse_unknown(module, rest)
    caches = CACHES.get()
    k_cache, v_cache = caches.tensors[2 * module.layer_idx : 2 * module.layer_idx + 2]
    out = functional.cached_attention(
        query,
        key,
        value,
        k_cache,
        v_cache,
        caches.lengths,
        attention_mask,
        scale=scaling,
        window=_window(sliding_window),
        softcap=softcap,
    )
    return out.transpose(1, 2), None


# Where the queries and the keys of each sequence start, in a batch that is packed into one row.
OFFSETS: ContextVar[tuple[Tensor, ...]] = ContextVar("te_softmax_offsets")


def attend_packed(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor,
    scaling: float | None = None,
    *,
    dropout: float = 0.0,
    is_causal: bool | None = None,
    softcap: float | None = None,
    sliding_window: int | None = None,
    **rest: Any,
) -> tuple[Tensor, None]:
    keywords.refuse_unknown(module, rest)
    heads, size = int(query.shape[1]), int(query.shape[3])
    q, k, v = (t.transpose(1, 2).reshape(-1, heads, size) for t in (query, key, value))
    queries, keys = OFFSETS.get()
    out = functional.packed_attention(
        q,
        k,
        v,
        queries,
        keys,
        scale=scaling,
        causal=_says_causal(module, is_causal),
        window=_window(sliding_window),
        softcap=softcap,
        dropout_p=dropout,
    )
    return out, None


def register() -> None:
    for name, function in (
        (NAME, attend),
        (CACHED_NAME, attend_cached),
        (PACKED_NAME, attend_packed),
    ):
        AttentionInterface.register(name, function)
        # Without a mask function under the same name, the mask would arrive as None.
        AttentionMaskInterface.register(name, make_mask)
    own_attention.watch(NAME)
