"""Attention on a cache that has FlashAttention's layout, with the tokens before the heads."""

from typing import Any

import torch
from torch import Tensor

from te_softmax import functional
from te_softmax._ops.cached_attention import write_back
from te_softmax._runtime import private

Pair = tuple[Tensor, Tensor]


def places(lengths: Tensor, new: Tensor) -> Tensor:
    return lengths.long()[:, None] + torch.arange(new.shape[1], device=new.device)


def rotate(x: Tensor, positions: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    half = int(cos.shape[1])
    cos, sin = (table[positions][:, :, None].float() for table in (cos, sin))
    turned, rest = x[..., : 2 * half].float(), x[..., 2 * half :]
    a, b = (turned[..., 0::2], turned[..., 1::2]) if interleaved else turned.chunk(2, -1)
    pair = torch.stack([a * cos - b * sin, a * sin + b * cos], -1 if interleaved else -2)
    return torch.cat([pair.flatten(-2).to(x.dtype), rest], -1)


def attend(
    q: Tensor,
    new: Pair | None,
    caches: Pair,
    lengths: Tensor,
    table: Tensor | None,
    options: dict[str, Any],
) -> Tensor | Pair:
    """A step of generation takes the kernels that append. Any other call takes a mask."""
    is_step = (
        new is not None
        and not torch.onnx.is_in_onnx_export()  # those nodes have the heads first
        and q.shape[1] == new[0].shape[1]
        and (options["window"][1] == 0 or q.shape[1] == 1)
    )
    if table is not None:
        if new is None or not is_step:
            raise NotImplementedError(
                "te_softmax implements block_table only with causal=True and a new k and v for "
                "each query, and does not export it; te_softmax.paged_attention exports"
            )
        return _paged(q, new, caches, lengths, table, options)
    if new is not None and is_step:
        q, k, v, k_cache, v_cache = (t.transpose(1, 2) for t in (q, *new, *caches))
        result: Any = functional.cached_attention(q, k, v, k_cache, v_cache, lengths, **options)
    else:
        if new is not None:
            _append(new, caches, lengths)
            lengths = lengths + new[0].shape[1]
        result = _masked(q, caches, lengths, dict(options))
    if options["return_lse"]:
        return result[0].transpose(1, 2).contiguous(), result[1]
    return result.transpose(1, 2).contiguous()


def _paged(
    q: Tensor, new: Pair, pages: Pair, lengths: Tensor, table: Tensor, options: dict[str, Any]
) -> Tensor | Pair:
    batch, tokens = q.shape[:2]
    offsets = torch.arange(batch + 1, device=q.device) * tokens
    q, k, v = (t.flatten(0, 1) for t in (q, *new))
    k_pages, v_pages = (t.transpose(1, 2) for t in pages)
    result: Any = functional.paged_attention(
        q, k, v, k_pages, v_pages, table, lengths, offsets, **options
    )
    if options["return_lse"]:
        out, lse = (t.unflatten(0, (batch, tokens)) for t in result)
        return out, lse.transpose(1, 2)
    return result.unflatten(0, (batch, tokens))


def _append(new: Pair, caches: Pair, lengths: Tensor) -> None:
    for cache, tokens in zip(caches, new, strict=True):
        slots = places(lengths, tokens)[:, :, None, None].expand_as(tokens)
        if torch.onnx.is_in_onnx_export():
            write_back(cache, cache.scatter(1, slots, tokens))
        else:
            cache.scatter_(1, slots, tokens)


def _is_traced() -> bool:
    return torch.compiler.is_compiling() or torch.onnx.is_in_onnx_export() or private.is_tracing()


def _masked(q: Tensor, caches: Pair, lengths: Tensor, options: dict[str, Any]) -> Any:
    (left, right), slopes = options.pop("window"), options.pop("alibi_slopes")
    if lengths.is_cpu and lengths.numel() and not _is_traced():
        longest = max(int(lengths.max()), 1)
        caches = caches[0][:, :longest], caches[1][:, :longest]
    slots = torch.arange(caches[0].shape[1], device=q.device)
    filled = slots < lengths[:, None]
    ahead = slots - places(lengths - q.shape[1], q)[:, None, :, None]
    mask = filled[:, None, None, :]
    if left is not None:
        mask = mask & (ahead >= -left)
    if right is not None:
        mask = mask & (ahead <= right)
    bias = None if slopes is None else -slopes[:, None, None] * ahead.abs()
    values = caches[1].masked_fill(~filled[:, :, None, None], 0)  # empty slots may hold NaN
    q, k, v = (t.transpose(1, 2) for t in (q, caches[0], values))
    return functional.attention(q, k, v, mask, bias=bias, **options)
