"""FlashAttention's functions, against their documented meaning in float64."""

import itertools
import math

import pytest
import torch
from te_softmax.flash_attn import flash_attn_func, flash_attn_with_kvcache

import te_softmax

flash = te_softmax.flash_attn
SLOPES = torch.tensor([0.5, 0.25, 0.1, 0.0])
OPTIONS = [
    {},
    {"causal": True, "softmax_scale": 0.2, "softcap": 1.5},
    {"window_size": (2, 1), "alibi_slopes": SLOPES},
    {"causal": True, "window_size": (3, -1), "alibi_slopes": SLOPES},
]


def reference(q, k, v, causal=False, softmax_scale=None, softcap=0, window_size=(-1, -1), **more):
    """For one sequence, `[tokens, heads, size]`. Gives the output and the log-sum-exp."""
    q, k, v = (t.cpu().double().repeat_interleave(4 // t.shape[1], 1) for t in (q, k, v))
    scores = torch.einsum("qhd,khd->hqk", q, k) * (softmax_scale or q.shape[2] ** -0.5)
    scores = softcap * (scores / softcap).tanh() if softcap else scores
    ahead = torch.arange(len(k)) - (torch.arange(len(q))[:, None] + len(k) - len(q))
    scores = scores - more.get("alibi_slopes", torch.zeros(4))[:, None, None] * ahead.abs()
    left, right = (math.inf if side < 0 else side for side in window_size)
    scores = scores.masked_fill((ahead < -left) | (ahead > (0 if causal else right)), -math.inf)
    out = torch.einsum("hqk,khd->qhd", scores.softmax(-1).nan_to_num(), v)
    return out.float(), scores.logsumexp(-1).float()


def on(device, options):
    return {name: v.to(device) if torch.is_tensor(v) else v for name, v in options.items()}


def close(actual, wanted):
    torch.testing.assert_close(actual.cpu(), wanted, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("options", OPTIONS)
def test_padded_and_packed(options, device):
    q, kv = torch.randn(2, 5, 4, 8, device=device), torch.randn(2, 7, 2, 2, 8, device=device)
    qkv, given = torch.randn(2, 5, 3, 4, 8, device=device), on(device, options)
    queries, keys = (torch.tensor([0, n, 2 * n], dtype=torch.int32, device=device) for n in (5, 7))
    wanted = torch.stack([reference(q[b], *kv[b].unbind(1), **options)[0] for b in range(2)])
    close(flash.flash_attn_kvpacked_func(q, kv, **given).view(2, 5, 32), wanted.flatten(2))
    packed = q.flatten(0, 1), kv.flatten(0, 1), queries, keys, 5, 7
    close(flash.flash_attn_varlen_kvpacked_func(*packed, **given), wanted.flatten(0, 1))
    wanted = torch.stack([reference(*row.unbind(1), **options)[0] for row in qkv])
    close(flash.flash_attn_qkvpacked_func(qkv, 0.0, **given), wanted)
    packed = qkv.flatten(0, 1), queries, 5
    close(flash.flash_attn_varlen_qkvpacked_func(*packed, **given), wanted.flatten(0, 1))


def rotated(x, positions, angles, interleaved):
    half = angles.shape[1]
    a, b = (slice(0, 2 * half, 2), slice(1, 2 * half, 2))
    if not interleaved:
        a, b = slice(half), slice(half, 2 * half)
    turned = torch.complex(x[..., a], x[..., b]) * torch.exp(1j * angles[positions])[:, None]
    x = x.clone()
    x[..., a], x[..., b] = turned.real, turned.imag
    return x


@pytest.mark.parametrize("options", OPTIONS)
@pytest.mark.parametrize(("tokens", "new"), [(1, 1), (3, 3), (2, 0), (1, 3)])
@pytest.mark.parametrize("interleaved", [None, True, False])
def test_with_a_cache(options, tokens, new, interleaved, device):
    lengths, angles = torch.tensor([9, 4], dtype=torch.int32), torch.randn(16, 2)
    q, (k, v) = torch.randn(2, tokens, 4, 8), torch.randn(2, 2, new, 2, 8)
    caches = torch.randn(2, 2, 16, 2, 8)
    caches[:, 0, 9:] = caches[:, 1, 4:] = math.nan
    given = {"cache_seqlens": lengths, "return_softmax_lse": True} | (
        {"k": k, "v": v} if new else {}
    )
    rotates = new and interleaved is not None
    if rotates:
        given |= {"rotary_cos": angles.cos(), "rotary_sin": angles.sin()}
        given["rotary_interleaved"] = interleaved
    own = [cache.clone().to(device) for cache in caches]
    out, lse = flash_attn_with_kvcache(q.to(device), *own, **on(device, given | options))
    for b, length in enumerate(lengths.tolist()):
        query, key, end = q[b], k[b], length + new
        if rotates:
            query = rotated(
                query, length + torch.arange(tokens) * bool(options), angles, interleaved
            )
            key = rotated(key, length + torch.arange(new), angles, interleaved)
        caches[0, b, length:end], caches[1, b, length:end] = key, v[b]
        wanted = reference(query, *caches[:, b, :end], **options)
        close(out[b], wanted[0])
        close(lse[b], wanted[1])
    torch.testing.assert_close(torch.stack(own).cpu(), caches, equal_nan=True)


def test_with_pages(device):
    q, k, v = torch.randn(3, 2, 3, 4, 8, device=device)
    pages, table = torch.randn(2, 4, 16, 4, 8, device=device), torch.tensor([[2, 0], [1, 3]])
    options = {"cache_seqlens": 15, "causal": True, "return_softmax_lse": True}
    caches = pages[:, table].flatten(2, 3)
    wanted = flash_attn_with_kvcache(q, *caches, k, v, **options)
    actual = flash_attn_with_kvcache(q, *pages, k, v, block_table=table.to(device), **options)
    torch.testing.assert_close(actual, wanted)
    assert torch.equal(pages[:, table].flatten(2, 3), caches)


def test_refused_by_name():
    q, table = torch.randn(2, 16, 4, 8), torch.tensor([[0], [1]])
    for function, name, value in [
        (flash_attn_func, "return_attn_probs", True),
        (flash_attn_func, "alibi_slopes", torch.ones(2, 4)),
        *itertools.product(
            [flash_attn_with_kvcache], ["cache_batch_idx", "cache_leftpad", "block_table"], [table]
        ),
    ]:
        with pytest.raises(NotImplementedError, match=name):
            function(q, q, q, **{name: value})


class Model(torch.nn.Module):
    def forward(self, qkv, k_cache, v_cache, lengths):
        q, k, v = qkv.unbind(2)
        q = flash.flash_attn_qkvpacked_func(qkv, causal=True, window_size=(2, -1))
        offsets = torch.arange(qkv.shape[0] + 1) * qkv.shape[1]
        k = flash.flash_attn_varlen_qkvpacked_func(qkv.flatten(0, 1), offsets, 0).view_as(k)
        out = flash_attn_with_kvcache(q, k_cache, v_cache, k, v, cache_seqlens=lengths, causal=True)
        return out, k_cache, v_cache


def test_exports(dynamo, tmp_path):
    def example(batch, tokens):
        caches = (torch.randn(batch, 20, 4, 8) for _ in "kv")
        return torch.randn(batch, tokens, 3, 4, 8), *caches, torch.randint(9, (batch,))

    axes = {"qkv": {0: "batch", 1: "tokens"}}
    axes |= {name: {0: "batch"} for name in ("k_cache", "v_cache", "lengths")}
    options = {"dynamic_shapes": axes} if dynamo else {"dynamic_axes": axes, "input_names": [*axes]}
    te_softmax.export(Model().eval(), example(2, 3), tmp_path / "m.onnx", dynamo=dynamo, **options)
    report = te_softmax.verify(Model(), tmp_path / "m.onnx", [example(3, 1), example(1, 6)])
    assert report and report.fused_nodes == 3, str(report)
