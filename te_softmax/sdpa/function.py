"""PyTorch's `scaled_dot_product_attention`, on our kernels."""

import sys

import torch
from torch import Tensor

from te_softmax import functional
from te_softmax._ops import arguments
from te_softmax._runtime.eager import refuse_unsupported


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Has the arguments and the meaning of `torch.nn.functional.scaled_dot_product_attention`.

    It takes float32, float16 and bfloat16, and no nested tensors. Dropout draws other numbers.
    """
    named = {"query": query, "key": key, "value": value, "attn_mask": attn_mask}
    arguments.tensors(named, ("query", "key", "value"), ("attn_mask",))
    align = "top_left"
    if (corner := _corner(attn_mask)) is not None:
        if is_causal:
            raise ValueError("attn_mask is a CausalBias and is_causal is set; give only one")
        attn_mask, is_causal, align = None, True, corner
    refuse_unsupported([query, key, value, attn_mask])
    if min(query.dim(), key.dim(), value.dim()) < 2:
        raise ValueError("query, key and value need at least two axes, [..., tokens, size]")
    is_bias = attn_mask is not None and attn_mask.dtype != torch.bool
    if attn_mask is not None and is_bias and not attn_mask.is_floating_point():
        raise TypeError(f"attn_mask is {attn_mask.dtype}; expected bool or floating point")

    rank = max(query.dim(), key.dim(), value.dim())
    has_heads = rank > 3 or enable_gqa
    q, k, v = _broadcast([_with_heads(t, rank, has_heads) for t in (query, key, value)], enable_gqa)
    if attn_mask is not None and rank != 4:
        attn_mask = _with_heads(attn_mask, rank, has_heads)
    batch = q.shape[:-3]
    if rank > 4:
        q, k, v = (t.flatten(0, -4) for t in (q, k, v))
        if attn_mask is not None:
            attn_mask = attn_mask.expand(*batch, -1, -1, -1).flatten(0, -4)
    out = functional.attention(
        q,
        k,
        v,
        None if is_bias else attn_mask,
        bias=attn_mask if is_bias else None,
        scale=scale,
        causal=bool(is_causal),
        align=align if is_causal else "bottom_right",
        dropout_p=dropout_p,
    )
    assert isinstance(out, Tensor)
    if rank >= 4:
        return out if rank == 4 else out.reshape(*batch, *out.shape[1:])
    out = out.squeeze(0 if has_heads else 1)
    return out if rank == 3 else out.squeeze(0)


def _corner(mask: Tensor | None) -> str | None:
    """Where the diagonal of a `CausalBias` lies. Its module is slow to import."""
    if mask is None or type(mask) is Tensor:
        return None
    module = sys.modules.get("torch.nn.attention.bias")
    if module is None or not isinstance(mask, module.CausalBias):
        return None
    return "top_left" if mask.variant == module.CausalVariant.UPPER_LEFT else "bottom_right"


def _with_heads(tensor: Tensor, rank: int, has_heads: bool) -> Tensor:
    """With at least four axes. Three are a batch of single heads, unless heads are shared."""
    while tensor.dim() < max(rank, 3):
        tensor = tensor.unsqueeze(0)
    return tensor if rank > 3 else tensor.unsqueeze(0 if has_heads else 1)


def _broadcast(tensors: list[Tensor], enable_gqa: bool) -> list[Tensor]:
    """To one batch, and to as many heads of keys as of values. It changes only what differs."""
    q, k, v = tensors
    if not q.shape[:-3] == k.shape[:-3] == v.shape[:-3]:
        batch = torch.broadcast_tensors(*(t[..., :1, :1, :1] for t in tensors))[0].shape[:-3]
        q, k, v = (t.expand(*batch, -1, -1, -1) for t in tensors)
    heads = [t.shape[-3] for t in tensors]
    if heads[0] == heads[1] == heads[2]:
        return [q, k, v]
    if not enable_gqa:
        most = max(heads)
        if any(count != 1 and count != most for count in heads):
            raise ValueError(
                f"query, key and value have {heads[0]}, {heads[1]} and {heads[2]} heads; to share "
                "heads, pass enable_gqa=True"
            )
        q = q.expand(*q.shape[:-3], most, -1, -1)
    if heads[1] != heads[2]:
        k, v = (t.repeat_interleave(q.shape[-3] // t.shape[-3], t.dim() - 3) for t in (k, v))
    return [q, k, v]
