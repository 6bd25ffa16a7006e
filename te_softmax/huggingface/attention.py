"""Our attention and its mask function, in the form that transformers calls them."""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface, masking_utils

from te_softmax import functional

NAME = "te_softmax"
CACHED_NAME, PACKED_NAME = "te_softmax_cached", "te_softmax_packed"


def make_mask(
    *,
    q_length: int,
    kv_length: int,
    q_offset: int | Tensor = 0,
    kv_offset: int = 0,
    mask_function: Callable[..., Any] = masking_utils.causal_mask_function,
    attention_mask: Tensor | None = None,
    allow_is_causal_skip: bool = True,
    allow_is_bidirectional_skip: bool = False,
    **rest: Any,
) -> Tensor | None:
    """The smallest mask that says everything.

    Returns `[batch, keys]` for padding under plain causality, `[batch, 1, 1, keys]` for padding
    alone, and None for either without padding. Anything else (packed sequences, sliding windows,
    static caches) gets the full mask.
    """
    causal = (
        mask_function is masking_utils.causal_mask_function
        and allow_is_causal_skip
        and not isinstance(q_offset, Tensor)
        and bool(q_offset + q_length == kv_offset + kv_length)
    )
    bidirectional = (
        mask_function is masking_utils.bidirectional_mask_function and allow_is_bidirectional_skip
    )
    if not causal and not bidirectional:
        return masking_utils.sdpa_mask(
            q_length=q_length,
            kv_length=kv_length,
            q_offset=q_offset,
            kv_offset=kv_offset,
            mask_function=mask_function,
            attention_mask=attention_mask,
            allow_is_causal_skip=False,
            allow_is_bidirectional_skip=False,
            **rest,
        )
    padding = masking_utils.prepare_padding_mask(attention_mask, kv_length, kv_offset)
    if padding is None:
        return None
    padding = padding[:, kv_offset : kv_offset + kv_length]
    return padding if causal else padding[:, None, None, :]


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
    **rest: Any,
) -> tuple[Tensor, None]:
    if rest.get("s_aux") is not None:
        raise NotImplementedError(
            "te_softmax has no attention sinks; use attn_implementation='eager'"
        )
    mask, bias, causal = attention_mask, position_bias, False
    if mask is None:
        causal = bool(getattr(module, "is_causal", True) if is_causal is None else is_causal)
    elif mask.is_floating_point():
        bias = mask if bias is None else mask + bias
        mask = None
    elif mask.dim() == 2:
        mask, causal = mask[:, None, None, :], True
    out = functional.attention(
        query,
        key,
        value,
        mask,
        scale=scaling,
        bias=bias,
        causal=causal,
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
    **rest: Any,
) -> tuple[Tensor, None]:
    window = None if sliding_window is None else (sliding_window - 1, 0)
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
        window=window,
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
    **rest: Any,
) -> tuple[Tensor, None]:
    heads, size = int(query.shape[1]), int(query.shape[3])
    q, k, v = (t.transpose(1, 2).reshape(-1, heads, size) for t in (query, key, value))
    queries, keys = OFFSETS.get()
    return functional.packed_attention(q, k, v, queries, keys, scale=scaling), None


def register() -> None:
    for name, function in (
        (NAME, attend),
        (CACHED_NAME, attend_cached),
        (PACKED_NAME, attend_packed),
    ):
        AttentionInterface.register(name, function)
        # Without a mask function under the same name, the mask would arrive as None.
        AttentionMaskInterface.register(name, make_mask)
