"""The operators' meaning, sharing no code with the product, and the accuracy rule.

Each function computes in the type it is given: float64 is the truth, and the tensors' own type is
the plain PyTorch that sets the tolerance.
"""

import itertools
import math

import torch


def offsets_from_keys(queries, keys, align="bottom_right", device=None):
    """Each query's position less each key's."""
    position = torch.arange(queries, device=device) + (keys - queries) * (align == "bottom_right")
    return position[:, None] - torch.arange(keys, device=device)


def visible_by_position(
    queries, keys, causal=False, window=None, align="bottom_right", device=None
):
    offset = offsets_from_keys(queries, keys, align, device)
    left, right = window or (None, None)
    visible = offset >= 0 if causal else torch.ones_like(offset, dtype=torch.bool)
    if left is not None:
        visible &= offset <= left
    if right is not None:
        visible &= -offset <= right
    return visible


def logits(scores, mask=None, *, scale=1.0, bias=None, softcap=None, alibi_slopes=None, **band):
    """-inf where a key is hidden."""
    x = scores * scale
    if softcap:
        x = softcap * torch.tanh(x / softcap)
    visible = visible_by_position(*x.shape[-2:], **band, device=x.device)
    if alibi_slopes is not None:
        offset = offsets_from_keys(*x.shape[-2:], band.get("align", "bottom_right"), x.device)
        x = x - (alibi_slopes.double()[:, None, None] * offset.abs()).to(x.dtype)
    if bias is not None:
        x, visible = x + bias.to(x.dtype), visible & (bias != -math.inf)
    if mask is not None:
        visible = visible & (mask != 0)
    return torch.where(visible, x, -math.inf)


def softmax(scores, mask=None, *, sinks=None, return_lse=False, **options):
    x = logits(scores, mask, **options)
    if sinks is not None:
        x = torch.cat([x, sinks.to(x.dtype)[:, None, None].expand(*x.shape[:-1], 1)], -1)
    anything = (x != -math.inf).any(-1, keepdim=True)
    x = torch.where(anything, x, 0)
    weights = (x.softmax(-1) * anything)[..., : scores.shape[-1]]
    if not return_lse:
        return weights
    lse = x.to(torch.promote_types(x.dtype, torch.float32)).logsumexp(-1)
    return weights, torch.where(anything[..., 0], lse, -math.inf)


def attention(q, k, v, mask=None, *, return_lse=False, **options):
    out, lse = _attend(q, k, v, mask, **options)
    return (out, lse) if return_lse else out


def _attend(q, k, v, mask=None, *, scale=None, dropout_factors=None, invariant=False, **options):
    k, v = (t.repeat_interleave(q.shape[1] // k.shape[1], 1) for t in (k, v))
    scale = 1 / math.sqrt(q.shape[-1]) if scale is None else scale
    weights, lse = softmax(q @ k.mT, mask, scale=scale, return_lse=True, **options)
    return (weights if dropout_factors is None else weights * dropout_factors.to(q.dtype)) @ v, lse


def _attend_tokens(q, k, v, **options):
    """One sequence, as [tokens, heads, size]."""
    results = _attend(*(t.transpose(0, 1)[None] for t in (q, k, v)), **options)
    return [t[0].transpose(0, 1) for t in results]


def _joined(results, return_lse):
    out, lse = map(torch.cat, zip(*results, strict=True))
    return (out, lse) if return_lse else out


def _spans(offsets):
    return list(itertools.starmap(slice, itertools.pairwise(offsets.tolist())))


def packed_attention(
    q, k, v, cu_seqlens_q, cu_seqlens_k, *, dropout_factors=None, return_lse=False, **options
):
    """`dropout_factors` is [tokens, heads, key tokens]."""
    tail = slice(int(cu_seqlens_q[-1]), None), slice(0)
    results = []
    for rows, keys in [*zip(_spans(cu_seqlens_q), _spans(cu_seqlens_k), strict=True), tail]:
        if dropout_factors is not None:
            options["dropout_factors"] = dropout_factors[rows, :, keys].transpose(0, 1)
        results.append(_attend_tokens(q[rows], k[keys], v[keys], **options))
    return _joined(results, return_lse)


def cached_attention(
    q, k, v, k_cache, v_cache, lengths, mask=None, *, bias=None, return_lse=False, **options
):
    full = (*q.shape[:3], k_cache.shape[2])
    results = []
    for b, start in enumerate(lengths.tolist()):
        end = start + q.shape[2]
        k_cache[b, :, start:end], v_cache[b, :, start:end] = k[b], v[b]
        own_mask, own_bias = (
            None if t is None else t.expand(full)[b, ..., :end] for t in (mask, bias)
        )
        keys, values = k_cache[b : b + 1, :, :end], v_cache[b : b + 1, :, :end]
        results.append(
            _attend(q[b : b + 1], keys, values, own_mask, bias=own_bias, causal=True, **options)
        )
    return _joined(results, return_lse)


def in_8_bits(rows):
    """The values and the scales, which float32 defines."""
    scales = rows.float().abs().amax(-1, keepdim=True) / 127
    return (rows.float() / scales).round().nan_to_num(0).to(torch.int8), scales


def _append_and_read(pages, scales, page, slot, new):
    last = page[-len(new) :], slice(None), slot[-len(new) :]
    if scales is None:
        pages[last] = new
        return pages[page, :, slot]
    pages[last], steps = in_8_bits(new)
    scales[last] = steps.to(scales.dtype)
    return (pages[page, :, slot] * scales[page, :, slot]).to(new.dtype)


def paged_attention(
    q, k, v, k_pages, v_pages, page_table, lengths, cu_seqlens, *, return_lse=False, **options
):
    size, left = k_pages.shape[2], (options.get("window") or [None])[0]
    results, scales = [], [options.pop(f"{x}_scales", None) for x in "kv"]
    for row, length, new in zip(page_table, lengths.tolist(), _spans(cu_seqlens), strict=True):
        count = new.stop - new.start
        if count:
            first = 0 if left is None else max(length - left, 0)
            token = torch.arange(first, length + count, device=q.device)
            page, slot = row[token // size], token % size
            keys = _append_and_read(k_pages, scales[0], page, slot, k[new])
            values = _append_and_read(v_pages, scales[1], page, slot, v[new])
            results.append(_attend_tokens(q[new], keys, values, causal=True, **options))
    results.append(_attend_tokens(q[int(cu_seqlens[-1]) :], k[:0], v[:0], **options))
    return _joined(results, return_lse)


def packed_softmax(scores, seqlens, heads, key_bias=None, *, scale=1.0):
    blocks, start, key = [], 0, 0
    for n in seqlens.tolist():
        block = scores[start : start + heads * n * n].reshape(heads, n, n)
        bias = None if key_bias is None else key_bias[key : key + n]
        blocks.append(softmax(block, scale=scale, bias=bias).flatten())
        start, key = start + heads * n * n, key + n
    return torch.cat(blocks)


def in_float64(tensors):
    return [t.double() if t.is_floating_point() else t for t in tensors]


def assert_accurate(actual, plain, truth, factor=2):
    """Within `factor` times plain PyTorch's error plus an ulp of the largest value (fp32: 16)."""
    assert (actual.shape, actual.dtype) == (plain.shape, plain.dtype)
    if not actual.numel():
        return
    actual, plain = actual.to(truth.device), plain.to(truth.device)
    empty = truth == -math.inf  # the log-sum-exp of a row that sees nothing
    assert (actual[empty] == -math.inf).all()
    actual, plain, truth = (t.masked_fill(empty, 0) for t in (actual, plain, truth))
    largest = truth.abs().max().item()
    ulp = torch.finfo(actual.dtype).eps * 2 ** math.floor(math.log2(largest)) if largest else 0
    allowed = factor * (plain - truth).abs().max() + ulp * (
        16 if actual.dtype == torch.float32 else 1
    )
    error = (actual - truth).abs().max()
    assert error <= allowed, f"the error is {error:.3g}, and {allowed:.3g} is allowed"


def differentiated(function, tensors, incoming):
    """The results, then the gradient of each input that has one. `incoming` is like the results."""
    tensors = [t.detach().requires_grad_(t.is_floating_point()) for t in tensors]
    results = function(*tensors)
    if torch.is_tensor(results):
        results, incoming = [results], [incoming]
    incoming = [t.to(result.dtype) for t, result in zip(incoming, results, strict=True)]
    learned = [t for t in tensors if t.requires_grad]
    gradients = torch.autograd.grad(results, learned, incoming, allow_unused=True)
    return *(t.detach() for t in results), *(t for t in gradients if t is not None)


def assert_trains_accurately(ours, plain, inputs, incoming):
    runs = [(ours, inputs), (plain, inputs), (plain, in_float64(inputs))]
    results = zip(*(differentiated(*run, incoming) for run in runs), strict=True)
    outputs = 1 if torch.is_tensor(incoming) else len(incoming)
    for index, (*narrow, truth) in enumerate(results):
        # A float64 bias beside float32 scores has a float32 gradient's precision.
        narrow = [t.float() if t.dtype == torch.float64 else t for t in narrow]
        assert_accurate(*narrow, truth, factor=2 if index < outputs else 3)


def assert_same_results(actual, wanted):
    """Each is a tensor, or a list or tuple of them."""
    actual, wanted = ([t] if torch.is_tensor(t) else t for t in (actual, wanted))
    for a, b in zip(actual, wanted, strict=True):
        assert_same_bits(a.detach(), b.detach())


def assert_same_bits(a, b):
    assert (a.shape, a.dtype) == (b.shape, b.dtype)
    dense = (t.cpu().clone(memory_format=torch.contiguous_format) for t in (a, b))
    assert torch.equal(*(t.view(torch.uint8) for t in dense))
