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
from te_softmax.huggingface import keywords, mask_functions, masks, own_attention
from te_softmax.huggingface.masks import Rule, make_mask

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


def _rule(
    module: torch.nn.Module, mask: Tensor | None, is_causal: bool | None, sliding_window: int | None
) -> Rule:
    """As in eager attention, a mask of four axes says all there is of causality and windows."""
    if (rule := masks.rule_of(mask)) is not None:
        return rule
    if mask is not None and mask.dim() != 2:
        return Rule(masks.plain(mask))
    left, right = _window(sliding_window) or (None, None)
    right = 0 if _says_causal(module, is_causal) else right
    return Rule(None if mask is None else mask[:, None, None, :], (left, right))


def _given_offsets(
    query: Tensor, key: Tensor, rule: Rule, of_queries: Tensor | None, of_keys: Tensor | None
) -> tuple[Tensor, Tensor] | None:
    """`cu_seq_lens_q` and `cu_seq_lens_k`, which count the tokens of the flattened batch."""
    of_queries = of_keys if of_queries is None else of_queries
    if of_queries is None:
        return None
    offsets = of_queries, of_queries if of_keys is None else of_keys
    (batch, _, queries, _), keys = query.shape, key.shape[2]
    if (rule.allowed is not None or queries != keys) and of_queries.shape[0] - 1 <= batch:
        return None  # one sequence a row, whose padding and past are in the mask
    if queries != keys and (last := int(offsets[1][-1])) != batch * keys:
        raise ValueError(
            f"cu_seq_lens_k ends at {last}, but attention has {batch * keys} keys. Packed "
            "sequences cannot continue from a cache; pass use_cache=False"
        )
    return offsets[0].to(query.device), offsets[1].to(query.device)


def _sequences_of(offsets: Tensor, like: Tensor) -> Tensor:
    batch, _, length, _ = like.shape
    tokens = torch.arange(batch * length, device=like.device).reshape(batch, length, 1)
    return (tokens >= offsets).sum(-1)


def _both(mask: Tensor | None, other: Tensor) -> Tensor:
    return other if mask is None else other & mask.bool()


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
    s_aux: Tensor | None = None,
    sinks: Tensor | None = None,
    **rest: Any,
) -> tuple[Tensor, None]:
    """The result is `[batch, queries, heads, size]`."""
    keywords.refuse_unknown(module, rest)
    rule = _rule(module, attention_mask, is_causal, sliding_window)
    mask, bias, sinks = rule.allowed, position_bias, s_aux if sinks is None else sinks
    if mask is not None and mask.is_floating_point():
        bias, mask = (mask if bias is None else mask + bias), None
    if indices is not None:
        mask = _both(mask, _selected(indices, key.shape[2]))
    offsets = given = _given_offsets(query, key, rule, cu_seq_lens_q, cu_seq_lens_k)
    if given is None and rule.offsets is not None:
        offsets = rule.offsets, rule.offsets
    options: dict[str, Any] = {"scale": scaling, "window": rule.window, "softcap": softcap}
    options["dropout_p"] = dropout
    has_own_sinks = sinks is not None and sinks.dim() > 1  # each query: [batch, heads, queries, 1]

    if offsets is not None and mask is None and bias is None and not has_own_sinks:
        q, k, v = (t.transpose(1, 2).flatten(0, 1) for t in (query, key, value))
        out = functional.packed_attention(q, k, v, *offsets, sinks=sinks, **options)
        return out.reshape(query.shape[0], query.shape[2], query.shape[1], value.shape[3]), None

    if given is not None:
        numbers = _sequences_of(given[0], query), _sequences_of(given[1], key)
        mask = _both(mask, masks.same_sequence(*numbers))
    elif rule.sequences is not None:
        mask = _both(mask, masks.same_sequence(rule.sequences, rule.sequences))
    options["bias"], options["align"] = bias, rule.align
    if has_own_sinks:
        out, lse = functional.attention(query, key, value, mask, return_lse=True, **options)
        out = (out * torch.sigmoid(lse[..., None] - sinks)).to(out.dtype)
    else:
        out = functional.attention(query, key, value, mask, sinks=sinks, **options)
    return out.transpose(1, 2).contiguous(), None


@dataclass
class Caches:
    """Each layer's key and value cache in turn, and how many slots of them are filled."""

    tensors: Sequence[Tensor]
    lengths: Tensor


# This and `attend_packed` are released, for exports by hand. `export_pretrained` uses neither.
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
    s_aux: Tensor | None = None,
    sinks: Tensor | None = None,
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
        sinks=s_aux if sinks is None else sinks,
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
    s_aux: Tensor | None = None,
    sinks: Tensor | None = None,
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
        sinks=s_aux if sinks is None else sinks,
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
    mask_functions.watch()
    own_attention.watch(NAME)
