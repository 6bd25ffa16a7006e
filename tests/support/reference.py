"""The operators' meaning, sharing no code with the product, and the accuracy rule.

Each function computes in the type it is given: float64 is the truth, and the tensors' own type is
the plain PyTorch that sets the tolerance.
"""

import itertools
import math

import torch


def visible_by_position(queries, keys, causal=False, window=None, align="bottom_right"):
    position = torch.arange(queries)[:, None] + (keys - queries if align == "bottom_right" else 0)
    key = torch.arange(keys)
    left, right = window or (None, None)
    visible = key <= position if causal else torch.ones(queries, keys, dtype=torch.bool)
    if left is not None:
        visible &= key >= position - left
    if right is not None:
        visible &= key <= position + right
    return visible


def softmax(scores, mask=None, *, scale=1.0, bias=None, softcap=None, **band):
    x = scores * scale
    if softcap:
        x = softcap * torch.tanh(x / softcap)
    visible = visible_by_position(*x.shape[-2:], **band).to(x.device) & (x != -math.inf)
    if bias is not None:
        x, visible = x + bias.to(x.dtype), visible & (bias != -math.inf)
    if mask is not None:
        visible = visible & (mask != 0)
    anything = visible.any(-1, keepdim=True)
    return torch.where(anything, torch.where(visible, x, -math.inf), 0).softmax(-1) * anything


def attention(q, k, v, mask=None, *, scale=None, dropout_factors=None, **options):
    k, v = (t.repeat_interleave(q.shape[1] // k.shape[1], 1) for t in (k, v))
    scale = 1 / math.sqrt(q.shape[-1]) if scale is None else scale
    weights = softmax(q @ k.mT, mask, scale=scale, **options)
    return (weights if dropout_factors is None else weights * dropout_factors.to(q.dtype)) @ v


def packed_attention(q, k, v, cu_seqlens_q, cu_seqlens_k, *, dropout_factors=None, **options):
    """`dropout_factors` is [tokens, heads, key tokens]."""
    out = q.new_zeros(*q.shape[:2], v.shape[2])
    spans = (
        itertools.starmap(slice, itertools.pairwise(t.tolist()))
        for t in (cu_seqlens_q, cu_seqlens_k)
    )
    for rows, keys in zip(*spans, strict=True):
        if dropout_factors is not None:
            options["dropout_factors"] = dropout_factors[rows, :, keys].transpose(0, 1)
        own = (t.transpose(0, 1)[None] for t in (q[rows], k[keys], v[keys]))
        out[rows] = attention(*own, **options)[0].transpose(0, 1)
    return out


def cached_attention(q, k, v, k_cache, v_cache, lengths, mask=None, *, bias=None, **options):
    full = (*q.shape[:3], k_cache.shape[2])
    outputs = []
    for b, start in enumerate(lengths.tolist()):
        end = start + q.shape[2]
        k_cache[b, :, start:end], v_cache[b, :, start:end] = k[b], v[b]
        own_mask, own_bias = (
            None if t is None else t.expand(full)[b, ..., :end] for t in (mask, bias)
        )
        keys, values = k_cache[b : b + 1, :, :end], v_cache[b : b + 1, :, :end]
        outputs.append(
            attention(q[b : b + 1], keys, values, own_mask, bias=own_bias, causal=True, **options)
        )
    return torch.cat(outputs)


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
    actual, plain, truth = actual.cpu(), plain.cpu(), truth.cpu()
    largest = truth.abs().max().item()
    ulp = torch.finfo(actual.dtype).eps * 2 ** math.floor(math.log2(largest)) if largest else 0
    allowed = factor * (plain - truth).abs().max() + ulp * (
        16 if actual.dtype == torch.float32 else 1
    )
    error = (actual - truth).abs().max()
    assert error <= allowed, f"the error is {error:.3g}, and {allowed:.3g} is allowed"


def differentiated(function, tensors, incoming):
    """The result, then the gradient of each floating-point input."""
    tensors = [t.detach().requires_grad_(t.is_floating_point()) for t in tensors]
    out = function(*tensors)
    learned = [t for t in tensors if t.requires_grad]
    return out.detach(), *torch.autograd.grad(out, learned, incoming.to(out.dtype))


def assert_trains_accurately(ours, plain, inputs, incoming):
    runs = [(ours, inputs), (plain, inputs), (plain, in_float64(inputs))]
    results = zip(*(differentiated(*run, incoming) for run in runs), strict=True)
    for index, (*narrow, truth) in enumerate(results):
        # A float64 bias beside float32 scores has a float32 gradient's precision.
        narrow = [t.float() if t.dtype == torch.float64 else t for t in narrow]
        assert_accurate(*narrow, truth, factor=3 if index else 2)


def assert_same_results(actual, wanted):
    """Each is a tensor, or a list or tuple of them."""
    actual, wanted = ([t] if torch.is_tensor(t) else t for t in (actual, wanted))
    for a, b in zip(actual, wanted, strict=True):
        assert_same_bits(a.detach(), b.detach())


def assert_same_bits(a, b):
    assert (a.shape, a.dtype) == (b.shape, b.dtype)
    dense = (t.cpu().clone(memory_format=torch.contiguous_format) for t in (a, b))
    assert torch.equal(*(t.view(torch.uint8) for t in dense))
