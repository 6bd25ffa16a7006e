"""FlashAttention 2's functions, on our kernels, which also export, and run on the CPU.

Tensors have the tokens before the heads. `deterministic`, `max_seqlen` and `num_splits` change
nothing: our results always repeat, and our kernels divide the work themselves.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from te_softmax import functional
from te_softmax.compat import flash_cache

__all__ = [
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
]
_INSTEAD = {
    "return_attn_probs": "no weights are stored; te_softmax.attention has return_lse",
    "block_table": "use flash_attn_with_kvcache, or te_softmax.paged_attention",
    "cache_batch_idx": "use a block_table",
    "cache_leftpad": "give te_softmax.cached_attention a mask",
}


def _refuse(**given: object) -> None:
    for name, value in given.items():
        if value is not None and value is not False:
            raise NotImplementedError(
                f"te_softmax does not implement {name} here: {_INSTEAD[name]}"
            )


def _options(
    scale: float | None, window_size: Sequence[int], softcap: float, slopes: Tensor | None
) -> dict[str, Any]:
    if slopes is not None and slopes.dim() == 2:
        raise NotImplementedError(
            "te_softmax does not implement alibi_slopes for each sequence; give one for each head"
        )
    return {
        "scale": scale,
        "window": tuple(None if side < 0 else side for side in window_size),
        "softcap": softcap if softcap > 0 else None,
        "alibi_slopes": slopes,
    }


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Tensor:
    """`q`, `k` and `v` are `[batch, tokens, heads, size]`."""
    _refuse(return_attn_probs=return_attn_probs)
    options = _options(softmax_scale, window_size, softcap, alibi_slopes)
    q, k, v = (t.transpose(1, 2) for t in (q, k, v))
    out: Any = functional.attention(q, k, v, causal=causal, dropout_p=dropout_p, **options)
    return out.transpose(1, 2).contiguous()


def flash_attn_kvpacked_func(q: Tensor, kv: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """`kv` is `[batch, tokens, 2, heads, size]`. The rest is as for `flash_attn_func`."""
    k, v = kv.unbind(2)
    return flash_attn_func(q, k, v, *args, **kwargs)


def flash_attn_qkvpacked_func(qkv: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """`qkv` is `[batch, tokens, 3, heads, size]`. The rest is as for `flash_attn_func`."""
    q, k, v = qkv.unbind(2)
    return flash_attn_func(q, k, v, *args, **kwargs)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> Tensor:
    """`q`, `k` and `v` are `[tokens, heads, size]`, one sequence after another."""
    _refuse(return_attn_probs=return_attn_probs, block_table=block_table)
    options = _options(softmax_scale, window_size, softcap, alibi_slopes)
    out: Any = functional.packed_attention(
        q, k, v, cu_seqlens_q, cu_seqlens_k, causal=causal, dropout_p=dropout_p, **options
    )
    return out.contiguous()


def flash_attn_varlen_kvpacked_func(q: Tensor, kv: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """`kv` is `[tokens, 2, heads, size]`. The rest is as for `flash_attn_varlen_func`."""
    k, v = kv.unbind(1)
    return flash_attn_varlen_func(q, k, v, *args, **kwargs)


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor, cu_seqlens: Tensor, max_seqlen: int, *args: Any, **kwargs: Any
) -> Tensor:
    """`qkv` is `[tokens, 3, heads, size]`. The rest is as for `flash_attn_varlen_func`."""
    q, k, v = qkv.unbind(1)
    return flash_attn_varlen_func(
        q, k, v, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen, *args, **kwargs
    )


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """Writes `k` and `v` into the caches at `cache_seqlens`, and attends to what they then hold.

    The caches are `[batch, capacity, heads, size]`, or with a `block_table`
    `[pages, page size, heads, size]`.
    """
    _refuse(cache_batch_idx=cache_batch_idx, cache_leftpad=cache_leftpad)
    if (k is None) != (v is None) or (rotary_cos is None) != (rotary_sin is None):
        raise ValueError("give both k and v or neither, and both rotary_cos and rotary_sin")
    if (k is not None and cache_seqlens is None) or (k is None and rotary_cos is not None):
        raise ValueError("k and v need cache_seqlens, and rotary_cos needs k and v")
    options = _options(softmax_scale, window_size, softcap, alibi_slopes)
    left, right = options["window"]
    options["window"], options["return_lse"] = (left, 0 if causal else right), return_softmax_lse
    lengths = k_cache.shape[1] if cache_seqlens is None else cache_seqlens
    if not isinstance(lengths, Tensor):
        lengths = torch.tensor(lengths, device=q.device)
    lengths = lengths.expand(q.shape[0])
    if k is not None and rotary_cos is not None and rotary_sin is not None:
        tables = rotary_cos, rotary_sin, rotary_interleaved
        k = flash_cache.rotate(k, flash_cache.places(lengths, k), *tables)
        is_ordered = options["window"] != (None, None)
        q = flash_cache.rotate(
            q, flash_cache.places(lengths, q if is_ordered else q[:, :1]), *tables
        )
    new = None if k is None or v is None else (k, v)
    return flash_cache.attend(q, new, (k_cache, v_cache), lengths, block_table, options)
