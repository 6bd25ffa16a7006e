"""The operators. docs/operators.md gives their exact meaning."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from onnx_ops.ops import table
from onnx_ops.ops.schema import Operator
from te_softmax._ops import arguments, interception, plain, sharding
from te_softmax._ops import attention as attention_ops
from te_softmax._ops import cached_attention as cache_ops
from te_softmax._ops import softmax as softmax_ops
from te_softmax._ops.arguments import Window
from te_softmax._ops.softmax_with_sinks import call_softmax_with_sinks
from te_softmax._runtime import private
from te_softmax._runtime.eager import refuse_unsupported
from te_softmax._runtime.registry import Call, draw_seed, has_kernels

Result = Tensor | Any  # the output, or with `return_lse` the pair of it and the lse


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
    band = arguments.band(causal, window, align)
    call = arguments.named(softmax_ops.DEFAULTS, band, scores=scores, mask=mask, bias=bias)
    call["scale"], call["dropout_p"] = scale, dropout_p
    return fused_softmax(call)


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
    arguments.tensors({"key_bias": key_bias}, (), ("key_bias",))
    call = {**softmax_ops.DEFAULTS, "scores": scores, "bias": key_bias}
    call["seqlens"], call["heads"] = arguments.lengths(seqlens), arguments.whole("heads", heads)
    call["scale"], call["dropout_p"] = scale, dropout_p
    return fused_softmax(call)


def fused_softmax(call: Call, shard: int = 0) -> Tensor:
    """Both layouts and both senses of the mask, for the functions above and the drop-in classes."""
    scores, is_packed = call["scores"], call["seqlens"] is not None
    arguments.tensors(call, table.SOFTMAX.inputs, table.SOFTMAX.optional)
    call["scale"] = arguments.number("scale", call["scale"])
    dropout_p = call["dropout_p"] = arguments.dropout(call["dropout_p"])
    if sharding.is_sharded(scores):
        operator = table.PACKED_SOFTMAX if is_packed else table.SOFTMAX
        return sharding.run_locally(operator, call, fused_softmax)
    if not has_kernels(scores):
        softmax_ops.softmax(arguments.on_meta(call))
        out = plain.packed_softmax(call) if is_packed else plain.softmax(call)
        return torch.nn.functional.dropout(out, dropout_p)
    if call["sinks"] is not None:  # only Megatron's class has them, and it has no dropout
        return call_softmax_with_sinks(call)[0]
    if dropout_p == 0:
        return softmax_ops.call_softmax(call)
    call["seed"] = draw_seed(scores.device, shard)
    return softmax_ops.call_softmax_dropout(call)[0]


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
    sinks: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    return_lse: bool = False,
    invariant: bool = False,
) -> Result:
    """`softmax(scale * q @ k.mT, ...) @ v` without storing the scores. See `softmax` for masking.

    Args:
        q: `[batch, heads, queries, head size]`.
        k: `[batch, key heads, keys, head size]`. Neighbouring query heads share a key head.
        v: `[batch, key heads, keys, value size]`.
        scale: defaults to `1 / sqrt(head size)`.
        softcap: replaces a score by `softcap * tanh(score / softcap)` before the bias is added.
        dropout_p: the probability of dropping a weight. Pass 0 in eval mode.
        sinks: `[heads]`, one more logit for each head, which takes weight but has no value.
        alibi_slopes: `[heads]`; adds `-slope * abs(position - key)` to the scores. No gradient.
        return_lse: also returns the log of each row's denominator, float32 `[batch, heads,
            queries]`, by which results over parts of the keys can be merged.
        invariant: a row's bits depend only on its query and the keys that it sees, so that a decode
            step gives the bits of the training pass.
    """
    band = arguments.band(causal, window, align)
    call = arguments.named(attention_ops.DEFAULTS, band, q=q, k=k, v=v, mask=mask, bias=bias)
    _check(table.ATTENTION, call, scale, softcap, sinks, alibi_slopes, return_lse, invariant)
    call["dropout_p"] = arguments.dropout(dropout_p)
    return _attend(call)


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
    sinks: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    return_lse: bool = False,
    invariant: bool = False,
) -> Result:
    """`attention` within each sequence of a batch that has no padding.

    Sequences may be empty. Rows after the last offset give zeros and zero gradients.

    Args:
        q: `[tokens, heads, head size]`, one sequence after another.
        k, v: `[key tokens, key heads, size]`, likewise.
        cu_seqlens_q: `[batch + 1]`, int32 or int64, on the same device: 0, then where each
            sequence ends.
        cu_seqlens_k: the same for k and v, if it differs.
    """
    call = arguments.named(attention_ops.DEFAULTS, arguments.band(causal, window), q=q, k=k, v=v)
    call["cu_seqlens_q"] = cu_seqlens_q
    call["cu_seqlens_k"] = cu_seqlens_q if cu_seqlens_k is None else cu_seqlens_k
    _check(table.PACKED_ATTENTION, call, scale, softcap, sinks, alibi_slopes, return_lse, invariant)
    call["dropout_p"] = arguments.dropout(dropout_p)
    return _attend(call)


def _check(
    operator: Operator,
    call: Call,
    scale: float | None,
    softcap: float | None,
    sinks: Tensor | None,
    alibi_slopes: Tensor | None,
    return_lse: bool,
    invariant: bool,
) -> None:
    """Adds the arguments that every attention takes to `call`, and checks the types of all."""
    call["scale"] = None if scale is None else arguments.number("scale", scale)
    call["softcap"] = arguments.softcap(softcap)
    call["sinks"], call["alibi_slopes"] = sinks, alibi_slopes
    call["return_lse"], call["invariant"] = bool(return_lse), bool(invariant)
    arguments.tensors(call, operator.inputs, operator.optional)
    if alibi_slopes is not None and alibi_slopes.requires_grad and torch.is_grad_enabled():
        raise arguments.slopes_cannot_learn()


def _attend(call: Call, shard: int = 0) -> Result:
    if not torch.compiler.is_dynamo_compiling() and (answer := interception.CURRENT.get()):
        with interception.intercepted(None):
            return answer(call)
    q, is_packed = call["q"], call["cu_seqlens_q"] is not None
    if sharding.is_sharded(q):
        operator = table.PACKED_ATTENTION if is_packed else table.ATTENTION
        return sharding.run_locally(operator, call, _attend)
    arguments.autocast(call, ("q", "k", "v"))
    if not has_kernels(q):
        attention_ops.attention(arguments.on_meta(call))
        return plain.run(plain.packed_attention if is_packed else plain.attention, call)
    if call["dropout_p"] > 0:
        call["seed"] = draw_seed(q.device, shard)
    if call["return_lse"]:
        return attention_ops.call_attention_with_lse(call)[:2]
    return attention_ops.call_attention(call)[0]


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
    sinks: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    return_lse: bool = False,
    invariant: bool = False,
) -> Result:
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
    band, defaults = arguments.band(True, window), cache_ops.CACHED[0].defaults
    call = arguments.named(defaults, band, q=q, k=k, v=v, mask=mask, bias=bias)
    call["k_cache"], call["v_cache"], call["lengths"] = k_cache, v_cache, lengths
    _check(table.CACHED_ATTENTION, call, scale, softcap, sinks, alibi_slopes, return_lse, invariant)
    return _attend_cached(call)


def paged_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    k_pages: Tensor,
    v_pages: Tensor,
    page_table: Tensor,
    lengths: Tensor,
    cu_seqlens: Tensor,
    *,
    scale: float | None = None,
    window: Window | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    return_lse: bool = False,
    invariant: bool = False,
    k_scales: Tensor | None = None,
    v_scales: Tensor | None = None,
) -> Result:
    """`cached_attention` for a packed batch whose cache lies in pages.

    A sequence may bring any number of new tokens, so one call serves prompts, chunks and single
    tokens together. Rows after the last offset give zeros, and are not written. A bad page number
    is treated as a length out of range is.

    Args:
        q, k, v: the new tokens, `[tokens, heads, size]`, one sequence after another.
        k_pages, v_pages: `[pages, key heads, page size, size]`, updated in place. The page size is
            a power of two from 16; on CUDA, prefer 64 or more.
        page_table: `[batch, pages of each]`, int32 or int64. Token `t` of sequence `b` lies in page
            `page_table[b, t // page_size]`. An entry that holds no visible key may be anything.
            Sequences may share full pages, but not a page that this call writes.
        lengths: `[batch]`: how many tokens each sequence already has in its pages.
        cu_seqlens: `[batch + 1]`: 0, then where each sequence's new tokens end.
        k_scales, v_scales: for int8 pages, which only the CPU takes. They are float32
            `[pages, key heads, page size, 1]`, and a key is `k_pages * k_scales`. The new tokens
            are rounded as they are written.
    """
    call = arguments.named(cache_ops.PAGED[0].defaults, arguments.band(True, window), q=q, k=k, v=v)
    call["k_pages"], call["v_pages"], call["page_table"] = k_pages, v_pages, page_table
    call["lengths"], call["cu_seqlens"] = lengths, cu_seqlens
    call["k_scales"], call["v_scales"] = k_scales, v_scales
    has_scales = k_scales is not None or v_scales is not None
    operator = table.QUANTISED_PAGED_ATTENTION if has_scales else table.PAGED_ATTENTION
    _check(operator, call, scale, softcap, sinks, alibi_slopes, return_lse, invariant)
    return _attend_cached(call)


def _attend_cached(call: Call, shard: int = 0) -> Result:
    is_paged, has_scales = call["page_table"] is not None, call["k_scales"] is not None
    pair = cache_ops.QUANTISED if has_scales else cache_ops.PAGED if is_paged else cache_ops.CACHED
    family = pair[1 if call["return_lse"] else 0]
    if sharding.is_sharded(call["q"]):
        return sharding.run_locally(family.declared, call, _attend_cached)
    given = [name for name in family.kernel.tensors if call[name] is not None]
    refuse_unsupported([call[name] for name in given])
    arguments.autocast(call, ("q", "k", "v"), None if has_scales else call[family.caches[0]].dtype)
    if private.is_tracing() and torch.onnx.is_in_onnx_export():
        return family.exported(call)

    learned = []
    for name in given:
        if call[name].requires_grad and name not in family.caches:
            learned.append(call[name])
            call[name] = call[name].detach()
    if has_kernels(call["q"]):
        result = family.run(call)
    else:
        family.run(arguments.on_meta(call))
        result = plain.run(plain.paged_attention if is_paged else plain.cached_attention, call)
    if learned and torch.is_grad_enabled() and not torch.compiler.is_compiling():
        if family.has_lse:
            return tuple(cache_ops.InferenceOnly.apply(t, *learned) for t in result)
        return cache_ops.InferenceOnly.apply(result, *learned)
    return result
