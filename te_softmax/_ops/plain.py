"""The operators in plain PyTorch, for devices that have no kernels of ours."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from onnx_ops.ops.masks import UNBOUNDED
from te_softmax._ops.arguments import FULL, Band, band_of, named
from te_softmax._runtime.registry import Call


def _in_band(band: Band, positions: Tensor, keys: int) -> Tensor:
    distance = torch.arange(keys, device=positions.device) - positions.unsqueeze(-1)
    visible = torch.ones_like(distance, dtype=torch.bool)
    if band.left != UNBOUNDED:
        visible = visible & (distance >= -band.left)
    if band.right != UNBOUNDED:
        visible = visible & (distance <= band.right)
    return visible


def hide(scores: Tensor, mask: Tensor | None, bias: Tensor | None, band: Band) -> Tensor:
    """Adds the bias to float32 scores and puts -inf where a key is hidden."""
    if bias is not None:
        scores = (scores + bias.float()).masked_fill(bias == -math.inf, -math.inf)
    if mask is not None:
        scores = scores.masked_fill(mask.logical_not(), -math.inf)
    if band.left != UNBOUNDED or band.right != UNBOUNDED:
        queries, keys = scores.shape[-2] if scores.dim() > 1 else 1, scores.shape[-1]
        positions = torch.arange(queries, device=scores.device) + (
            0 if band.top_left else keys - queries
        )
        visible = _in_band(band, positions if scores.dim() > 1 else positions[0], keys)
        scores = scores.masked_fill(~visible, -math.inf)
    return scores


def normalise(scores: Tensor) -> Tensor:
    """Softmax that gives zeros, and zero gradients, for a row of -inf."""
    empty = (scores == -math.inf).all(-1, keepdim=True)
    return scores.masked_fill(empty, 0).softmax(-1).masked_fill(empty, 0)


def softmax(call: Call) -> Tensor:
    scores, mask = call["scores"], call["mask"]
    if mask is not None and call["mask_hides"]:
        mask = mask == 0
    hidden = hide(scores.float() * call["scale"], mask, call["bias"], band_of(call))
    return normalise(hidden).to(scores.dtype)


def packed_softmax(call: Call) -> Tensor:
    scores, lengths, heads = call["scores"], call["seqlens"].tolist(), call["heads"]
    blocks = scores.split([heads * n * n for n in lengths])
    biases = [None] * len(lengths) if call["bias"] is None else call["bias"].split(lengths)
    results = [
        softmax({**call, "scores": block.reshape(heads * n, n), "bias": bias}).flatten()
        for n, block, bias in zip(lengths, blocks, biases, strict=True)
    ]
    return torch.cat(results) if results else scores.clone()


def _by_key_head(x: Tensor, kv: Tensor) -> Tensor:
    """Query heads that share a key head become more rows."""
    batch, heads, queries, size = x.shape
    return x.reshape(batch, kv.shape[1], heads * queries // max(kv.shape[1], 1), size)


def attention(call: Call) -> Tensor:
    q, k, v = call["q"], call["k"], call["v"]
    scale = max(q.shape[-1], 1) ** -0.5 if call["scale"] is None else call["scale"]
    with torch.autocast(q.device.type, enabled=False):
        dots = _by_key_head(q.float(), k) @ k.float().mT
        scores = dots.reshape(*q.shape[:3], k.shape[2]) * scale
        if softcap := call["softcap"]:
            scores = softcap * torch.tanh(scores / softcap)
        weights = normalise(hide(scores, call["mask"], call["bias"], band_of(call)))
        weights = torch.nn.functional.dropout(weights, call["dropout_p"])
        return (_by_key_head(weights, v) @ v.float()).reshape(*q.shape[:3], v.shape[3]).to(q.dtype)


def packed_attention(call: Call) -> Tensor:
    q, k, v = call["q"], call["k"], call["v"]
    cu_seqlens_q, cu_seqlens_k = call["cu_seqlens_q"], call["cu_seqlens_k"]

    def sequences(tokens: Tensor, offsets: Tensor) -> Sequence[Tensor]:
        *real, _ = tokens.split([*offsets.diff().tolist(), len(tokens) - int(offsets[-1])])
        return [sequence.transpose(0, 1)[None] for sequence in real]

    parts = sequences(q, cu_seqlens_q), sequences(k, cu_seqlens_k), sequences(v, cu_seqlens_k)
    results = [
        attention({**call, "q": q_part, "k": k_part, "v": v_part})[0].transpose(0, 1)
        for q_part, k_part, v_part in zip(*parts, strict=True)
    ]
    tail = q.new_zeros(len(q) - int(cu_seqlens_q[-1]), q.shape[1], v.shape[2])
    return torch.cat([*results, tail])


def cached_attention(call: Call) -> Tensor:
    q, k_cache, v_cache, lengths = call["q"], call["k_cache"], call["v_cache"], call["lengths"]
    queries, capacity = q.shape[2], k_cache.shape[2]
    fits = ((lengths >= 0) & (lengths <= capacity - queries)).reshape(-1, 1, 1, 1)
    positions = lengths.reshape(-1, 1, 1).long() + torch.arange(queries, device=q.device)
    for cache, new in ((k_cache, call["k"]), (v_cache, call["v"])):
        index = positions.unsqueeze(-1).where(fits, 0).expand(new.shape)
        cache.scatter_(2, index, new.where(fits, cache.gather(2, index)))
    filled = (
        torch.arange(capacity, device=q.device).unsqueeze(-1)
        < lengths.reshape(-1, 1, 1, 1) + queries
    )
    visible = _in_band(band_of(call), positions, capacity)
    visible = visible if call["mask"] is None else visible & call["mask"].bool()
    out = attention(named(call, FULL, k=k_cache, v=v_cache.where(filled, 0), mask=visible))
    return out.where(fits, math.nan)
