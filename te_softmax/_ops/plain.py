"""The operators in plain PyTorch, for devices that have no kernels of ours."""

import math
import warnings
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from onnx_ops.ops.masks import UNBOUNDED
from onnx_ops.ops.paged_attention import MOST_STEPS
from te_softmax._ops.arguments import FULL, Band, band_of
from te_softmax._runtime.registry import Call

Results = tuple[Tensor, Tensor]  # the output and the lse


def _in_band(band: Band, positions: Tensor, keys: int) -> Tensor:
    distance = torch.arange(keys, device=positions.device) - positions.unsqueeze(-1)
    visible = torch.ones_like(distance, dtype=torch.bool)
    if band.left != UNBOUNDED:
        visible = visible & (distance >= -band.left)
    if band.right != UNBOUNDED:
        visible = visible & (distance <= band.right)
    return visible


def _positions(band: Band, queries: int, keys: int, device: torch.device) -> Tensor:
    return torch.arange(queries, device=device) + (0 if band.top_left else keys - queries)


def hide(scores: Tensor, mask: Tensor | None, bias: Tensor | None, band: Band) -> Tensor:
    """Adds the bias to float32 scores and puts -inf where a key is hidden."""
    if bias is not None:
        scores = (scores + bias.float()).masked_fill(bias == -math.inf, -math.inf)
    if mask is not None:
        scores = scores.masked_fill(mask.logical_not(), -math.inf)
    if band.left != UNBOUNDED or band.right != UNBOUNDED:
        queries, keys = scores.shape[-2] if scores.dim() > 1 else 1, scores.shape[-1]
        positions = _positions(band, queries, keys, scores.device)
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
    if call["sinks"] is None:
        return normalise(hidden).to(scores.dtype)
    column = call["sinks"].float()[:, None, None].expand(*scores.shape[:-1], 1)
    return normalise(torch.cat([hidden, column], -1))[..., :-1].to(scores.dtype)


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


def run(operator: Callable[[Call], Results], call: Call) -> Tensor | Results:
    """One of the attention operators below, with the results that the call asks for."""
    if call["invariant"]:
        warnings.warn(
            f"plain PyTorch, which runs on {call['q'].device.type}, cannot keep invariant=True: "
            "the results are right to rounding. To keep it, use the CPU or CUDA",
            stacklevel=4,
        )
    results = operator(call)
    return results if call["return_lse"] else results[0]


def attention(call: Call, positions: Tensor | None = None) -> Results:
    """`positions` are the queries', if they are not where the band's alignment puts them."""
    q, k, v, band = call["q"], call["k"], call["v"], band_of(call)
    keys = k.shape[2]
    scale = max(q.shape[-1], 1) ** -0.5 if call["scale"] is None else call["scale"]
    if positions is None:
        positions = _positions(band, q.shape[2], keys, q.device)
    with torch.autocast(q.device.type, enabled=False):
        dots = _by_key_head(q.float(), k) @ k.float().mT
        scores = dots.reshape(*q.shape[:3], keys) * scale
        if softcap := call["softcap"]:
            scores = softcap * torch.tanh(scores / softcap)
        if call["alibi_slopes"] is not None:
            distance = torch.arange(keys, device=q.device) - positions.unsqueeze(-1)
            scores = scores - call["alibi_slopes"].float()[:, None, None] * distance.abs()
        scores = hide(scores, call["mask"], call["bias"], FULL)
        scores = scores.masked_fill(~_in_band(band, positions, keys), -math.inf)
        if call["sinks"] is not None:
            sinks = call["sinks"].float()[:, None, None].expand(*q.shape[:3], 1)
            scores = torch.cat([scores, sinks], -1)
        empty = (scores == -math.inf).all(-1)
        lse = scores.masked_fill(empty[..., None], 0).logsumexp(-1).masked_fill(empty, -math.inf)
        weights = torch.nn.functional.dropout(normalise(scores)[..., :keys], call["dropout_p"])
        out = (_by_key_head(weights, v) @ v.float()).reshape(*q.shape[:3], v.shape[3])
        return out.to(q.dtype), lse


def _sequences(tokens: Tensor, offsets: Tensor) -> Sequence[Tensor]:
    """Each as a batch of one. The last is what follows the last offset."""
    parts = tokens.split([*offsets.diff().tolist(), len(tokens) - int(offsets[-1])])
    return [part.transpose(0, 1)[None] for part in parts]


def _packed(call: Call, qkv: Sequence[Sequence[Tensor]], results: Sequence[Results]) -> Results:
    """The sequences' results end to end, and then those of the tail, which sees no key."""
    q, k, v = (parts[-1] for parts in qkv)
    tail = attention({**call, "q": q, "k": k[:, :, :0], "v": v[:, :, :0]})
    out, lse = (
        torch.cat([part[0].transpose(0, 1) for part in parts])
        for parts in zip(*results, tail, strict=True)
    )
    return out, lse


def packed_attention(call: Call) -> Results:
    qkv = [_sequences(call[x], call[f"cu_seqlens_{y}"]) for x, y in ("qq", "kk", "vk")]
    real = list(zip(*qkv, strict=True))[:-1]
    return _packed(call, qkv, [attention({**call, "q": q, "k": k, "v": v}) for q, k, v in real])


def cached_attention(call: Call) -> Results:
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
    out, lse = attention({**call, "k": k_cache, "v": v_cache.where(filled, 0)}, positions)
    return out.where(fits, math.nan), lse.where(fits[..., 0], math.nan)


def in_8_bits(rows: Tensor) -> tuple[Tensor, Tensor]:
    scales = (rows.abs().amax(-1, keepdim=True) / MOST_STEPS).nan_to_num(math.nan, math.nan)
    steps = (rows / scales).round().clamp(-MOST_STEPS, MOST_STEPS)
    return steps.where(scales > 0, 0).to(torch.int8), scales


def paged_attention(call: Call) -> Results:
    pages, _, page_size, _ = call["k_pages"].shape

    def attend(q: Tensor, k: Tensor, v: Tensor, table: Tensor, length: int) -> Results:
        count, left = q.shape[2], call["window_left"]
        fits = 0 <= length <= len(table) * page_size - count
        first = 0 if left == UNBOUNDED else max(length - left, 0)
        keys = torch.arange(*(first, length + count) if fits and count else (0,), device=q.device)
        page, slot = table[keys // page_size].long(), keys % page_size
        if not fits or ((page < 0) | (page >= pages)).any():
            out, lse = attention({**call, "q": q, "k": k, "v": v})
            return out.fill_(math.nan), lse.fill_(math.nan)
        seen, old = {}, len(keys) - count
        for name, new in (("k", k), ("v", v)):
            pool, scales = call[f"{name}_pages"], call[f"{name}_scales"]
            rows = new[0].transpose(0, 1)
            if scales is not None:
                rows, scales[page[old:], :, slot[old:]] = in_8_bits(rows.float())
            pool[page[old:], :, slot[old:]] = rows
            rows = pool[page, :, slot]
            if scales is not None:
                rows = rows * scales[page, :, slot]
            seen[name] = rows.transpose(0, 1)[None]
        return attention({**call, "q": q, **seen})

    qkv = [_sequences(call[name], call["cu_seqlens"]) for name in "qkv"]
    real = zip(*qkv, call["page_table"], call["lengths"].tolist(), strict=False)
    return _packed(call, qkv, [attend(*sequence) for sequence in real])
