"""The operators. docs/operators.md gives their exact meaning."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from te_softmax._ops import arguments as _arguments
from te_softmax._ops import attention as _attention_ops
from te_softmax._ops import cached_attention as _cache_ops
from te_softmax._ops import plain, sharding
from te_softmax._ops import softmax as _softmax_ops
from te_softmax._ops.arguments import FULL, Band, Window
from te_softmax._runtime.eager import refuse_unsupported
from te_softmax._runtime.registry import draw_seed, has_kernels


def softmax(
    scores: Tensor,
    mask: Tensor | None = None,
    *,
    scale: float = 1.0,
    bias: Tensor | None = None,
    causal: bool = False,
    window: Window | None = None,
    align: str = "bottom_right",
    dropout_p: float = 0.0,
) -> Tensor:
    """Softmax of `scale * scores + bias` over the visible keys, computed in float32.

    A hidden key weighs exactly 0, and a row with no visible key gives zeros.

    Args:
        scores: `[..., queries, keys]`, float32, float16 or bfloat16. The result is like it.
        mask: bool or integer, true where a key is attended. Broadcasts to the scores.
        bias: floating point; -inf hides a key. Broadcasts to the scores.
        causal: hides the keys after a query's position.
        window: `(left, right)` keeps keys that far from the position; None is unbounded.
        align: "bottom_right" lines up the last query and key, "top_left" the first.
        dropout_p: the probability of dropping a weight. Pass 0 in eval mode.
    """
    band = _arguments.band(causal, window, align)
    return fused_softmax(scores, mask, bias, None, scale, band, dropout_p=dropout_p)


def packed_softmax(
    scores: Tensor,
    seqlens: Tensor | Sequence[int],
    heads: int,
    key_bias: Tensor | None = None,
    *,
    scale: float = 1.0,
    dropout_p: float = 0.0,
) -> Tensor:
    """Softmax over a batch without padding, in one launch.

    Args:
        scores: flat, one `[heads, length, length]` block after another. The result is like it.
        seqlens: each sequence's length, on the host or on the scores' device.
        key_bias: flat, one additive value for each key of each sequence.
    """
    _arguments.tensors({}, key_bias=key_bias)
    lengths = _arguments.lengths(seqlens)
    return fused_softmax(
        scores,
        None,
        key_bias,
        lengths,
        scale,
        FULL,
        _arguments.whole("heads", heads),
        dropout_p=dropout_p,
    )


def fused_softmax(
    scores: Tensor,
    mask: Tensor | None,
    bias: Tensor | None,
    seqlens: Tensor | None,
    scale: float,
    band: Band,
    heads: int = 1,
    *,
    mask_hides: bool = False,
    dropout_p: float = 0.0,
    shard: int = 0,
) -> Tensor:
    """Both layouts and both senses of the mask, for the functions above and the drop-in classes."""
    if type(scores) is not Tensor or bias is not None or not (mask is None or type(mask) is Tensor):
        _arguments.tensors({"scores": scores}, mask=mask, bias=bias)
    scale, dropout_p = _arguments.number("scale", scale), _arguments.dropout(dropout_p)
    if sharding.is_sharded(scores):
        run = functools.partial(
            fused_softmax,
            scale=scale,
            band=band,
            heads=heads,
            mask_hides=mask_hides,
            dropout_p=dropout_p,
        )
        return sharding.softmax(run, band != FULL, scores, mask, bias, seqlens)
    arguments = (scores, mask, bias, seqlens, scale, *band, heads, mask_hides)
    if not has_kernels(scores):
        _softmax_ops.softmax(*_arguments.on_meta(arguments))
        if seqlens is not None:
            out = plain.packed_softmax(scores, seqlens, heads, bias, scale)
        else:
            out = plain.softmax(
                scores, mask == 0 if mask_hides and mask is not None else mask, bias, scale, band
            )
        out = torch.nn.functional.dropout(out, dropout_p)
    elif dropout_p == 0:
        out = _softmax_ops.call_softmax(*arguments)
    else:
        out, _ = _softmax_ops.call_softmax_dropout(
            *arguments, draw_seed(scores.device, shard), dropout_p
        )
    return out


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    *,
    scale: float | None = None,
    bias: Tensor | None = None,
    causal: bool = False,
    window: Window | None = None,
    align: str = "bottom_right",
    softcap: float | None = None,
    dropout_p: float = 0.0,
) -> Tensor:
    """`softmax(scale * q @ k.mT, ...) @ v` without storing the scores. See `softmax` for masking.

    Args:
        q: `[batch, heads, queries, head size]`.
        k: `[batch, key heads, keys, head size]`. Neighbouring query heads share a key head.
        v: `[batch, key heads, keys, value size]`.
        scale: defaults to `1 / sqrt(head size)`.
        softcap: replaces a score by `softcap * tanh(score / softcap)` before the bias is added.
        dropout_p: the probability of dropping a weight. Pass 0 in eval mode.
    """
    _arguments.tensors({"q": q, "k": k, "v": v}, mask=mask, bias=bias)
    band = _arguments.band(causal, window, align)
    return _attend(q, k, v, mask, bias, None, None, scale, band, softcap, dropout_p)


def packed_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor | None = None,
    *,
    scale: float | None = None,
    causal: bool = False,
    window: Window | None = None,
    softcap: float | None = None,
    dropout_p: float = 0.0,
) -> Tensor:
    """`attention` within each sequence of a batch that has no padding.

    Sequences may be empty. Rows after the last offset give zeros and zero gradients.

    Args:
        q: `[tokens, heads, head size]`, one sequence after another.
        k, v: `[key tokens, key heads, size]`, likewise.
        cu_seqlens_q: `[batch + 1]`, int32 or int64, on the same device: 0, then where each
            sequence ends.
        cu_seqlens_k: the same for k and v, if it differs.
    """
    _arguments.tensors(
        {"q": q, "k": k, "v": v, "cu_seqlens_q": cu_seqlens_q}, cu_seqlens_k=cu_seqlens_k
    )
    offsets = cu_seqlens_q, cu_seqlens_q if cu_seqlens_k is None else cu_seqlens_k
    band = _arguments.band(causal, window)
    return _attend(q, k, v, None, None, *offsets, scale, band, softcap, dropout_p)


def _attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    bias: Tensor | None,
    cu_seqlens_q: Tensor | None,
    cu_seqlens_k: Tensor | None,
    scale: float | None,
    band: Band,
    softcap: float | None,
    dropout_p: float,
    shard: int = 0,
) -> Tensor:
    if sharding.is_sharded(q):
        run = functools.partial(
            _attend, scale=scale, band=band, softcap=softcap, dropout_p=dropout_p
        )
        return sharding.attention(run, q, k, v, mask, bias, cu_seqlens_q, cu_seqlens_k)
    cap, dropout_p = _arguments.softcap(softcap), _arguments.dropout(dropout_p)
    scale = None if scale is None else _arguments.number("scale", scale)
    q, k, v = _arguments.autocast(q, k, v)
    tensors, options = (
        (q, k, v, mask, bias, cu_seqlens_q, cu_seqlens_k),
        (scale, *band, cap, dropout_p),
    )
    if has_kernels(q):
        seed = draw_seed(q.device, shard) if dropout_p > 0 else None
        return _attention_ops.call_attention(*tensors, seed, *options)[0]
    _attention_ops.attention(*_arguments.on_meta(tensors), None, *options)
    if cu_seqlens_q is None or cu_seqlens_k is None:
        return plain.attention(q, k, v, mask, bias, scale, band, cap, dropout_p)
    return plain.packed_attention(q, k, v, cu_seqlens_q, cu_seqlens_k, scale, band, cap, dropout_p)


def cached_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    lengths: Tensor,
    mask: Tensor | None = None,
    *,
    scale: float | None = None,
    bias: Tensor | None = None,
    window: Window | None = None,
    softcap: float | None = None,
) -> Tensor:
    """Writes k and v into the caches at `lengths`, then attends causally. For inference only.

    It does not advance `lengths`. A length out of range is an error on the CPU; on CUDA nothing
    is written and that sequence's output is NaN. To export it, make each cache an input of
    `forward` and return it.

    Args:
        q, k, v: the new tokens, as for `attention`.
        k_cache, v_cache: `[batch, key heads, capacity, size]`, updated in place.
        lengths: `[batch]`, int32 or int64, on the same device: how many slots are already filled.
        mask, bias: broadcast to `[batch, heads, queries, capacity]`.
    """
    required = {"q": q, "k": k, "v": v, "k_cache": k_cache, "v_cache": v_cache, "lengths": lengths}
    _arguments.tensors(required, mask=mask, bias=bias)
    if sharding.is_sharded(q):

        def run(*tensors: Any, shard: int) -> Tensor:
            *rest, bias = tensors
            return cached_attention(*rest, scale=scale, bias=bias, window=window, softcap=softcap)

        return sharding.cached_attention(run, q, k, v, k_cache, v_cache, lengths, mask, bias)
    refuse_unsupported((q, k, v, k_cache, v_cache, bias))
    band, cap = _arguments.band(True, window), _arguments.softcap(softcap)
    scale = None if scale is None else _arguments.number("scale", scale)
    q, k, v = _arguments.autocast(q, k, v, dtype=k_cache.dtype)
    arguments = (q, k, v, k_cache, v_cache, lengths, mask, bias, scale, band.left, cap)
    if torch.jit.is_tracing() and torch.onnx.is_in_onnx_export():
        return _cache_ops.traced_cached_attention(*arguments)

    learned = [t for t in (q, k, v, bias) if t is not None and t.requires_grad]
    if learned:
        q, k, v, bias = q.detach(), k.detach(), v.detach(), None if bias is None else bias.detach()
        arguments = (q, k, v, k_cache, v_cache, lengths, mask, bias, scale, band.left, cap)
    if has_kernels(q):
        out = _cache_ops.cached_attention(*arguments)
    else:
        _cache_ops.cached_attention(*_arguments.on_meta(arguments))
        out = plain.cached_attention(
            q, k, v, k_cache, v_cache, lengths, mask, bias, scale, band, cap
        )
    if learned and torch.is_grad_enabled() and not torch.compiler.is_compiling():
        out = _cache_ops.InferenceOnly.apply(out, *learned)
    return out
