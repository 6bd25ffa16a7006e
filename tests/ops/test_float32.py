"""float32 attention keeps float32's precision and range, although tensor cores have neither."""

import math
from functools import partial

import pytest
import torch

import te_softmax
from support import reference

LARGEST = torch.finfo(torch.float32).max


@pytest.fixture(params=[1, 40, 600], ids=lambda n: f"{n} queries")
def queries(request):
    return request.param


@pytest.fixture(params=[32, 64, 128, 256], ids=lambda n: f"size {n}")
def qkv(request, queries, device):
    return [torch.randn(1, 2, n, request.param, device=device) for n in (queries, 530, 530)]


def assert_trains_accurately(inputs, incoming=None, **options):
    functions = (partial(module.attention, **options) for module in (te_softmax, reference))
    incoming = torch.randn_like(inputs[0]) if incoming is None else incoming
    reference.assert_trains_accurately(*functions, inputs, incoming)


def test_large_scores(qkv):
    """The exponential magnifies their rounding, far past the rule's sixteen units."""
    assert_trains_accurately(qkv, scale=1.0)


@pytest.mark.parametrize("power", [30, 100])
def test_columns_of_very_different_sizes(qkv, power):
    q, k, v = qkv
    sizes = 2.0 ** torch.linspace(-power, power, q.shape[-1], device=q.device).round()

    def resized(module):
        return lambda q, k, v: module.attention(q * sizes, k / sizes, v * sizes) / sizes

    inputs, incoming = [q, k, v], torch.randn_like(q)
    reference.assert_trains_accurately(resized(te_softmax), resized(reference), inputs, incoming)


@pytest.mark.parametrize("size", [64, 128])
def test_long_sums_do_not_drift(queries, size, device):
    """Terms of one sign show any rounding that goes one way."""
    keys = 20000 if device == "cuda" else 3000
    q, k, v = (torch.randn(1, 1, n, size, device=device) for n in (queries, keys, keys))
    assert_trains_accurately([q / 4, k, v + 3], torch.randn_like(q) + 3)


@pytest.mark.parametrize(("queries", "size"), [(1, 128), (2, 128), (1, 64), (1, 130)])
def test_one_rounding_does_not_decide_a_lone_querys_gradient(queries, size, device):
    """Values far from zero make grad_out . out large, and its rounding shifts every key alike."""
    keys = 20000 if device == "cuda" else 3000
    for _ in range(60):
        q, k, v = (torch.randn(1, 1, n, size, device=device) for n in (queries, keys, keys))
        assert_trains_accurately([q / 4, k, v + 3], torch.randn_like(q) + 3)


def test_hidden_keys_may_hold_anything(qkv):
    q, k, v = qkv
    mask = torch.arange(k.shape[2], device=k.device) % 5 > 0
    clean = te_softmax.attention(q, k, v, mask)
    for garbage in (math.nan, math.inf, -math.inf, LARGEST):
        k[:, :, ~mask], v[:, :, ~mask] = garbage, -LARGEST
        reference.assert_same_bits(te_softmax.attention(q, k, v, mask), clean)


@pytest.mark.parametrize("factor", [1.0, 1.0001, 0.9999, 1e30, 1e-30])
def test_an_infinite_key_scores_minus_infinity(qkv, factor):
    """Whether the query's low bits are zero, above or below."""
    q, k, v = qkv
    mask = torch.arange(k.shape[2], device=k.device) % 5 > 0
    q[..., 3], k[..., 3] = factor, 0
    hidden = te_softmax.attention(q, k, v, mask)
    k[:, :, ~mask, 3] = -math.inf
    reference.assert_same_bits(te_softmax.attention(q, k, v), hidden)
    q[..., 3] = -factor
    assert te_softmax.attention(q, k, v).isnan().all()


def test_infinite_queries(qkv):
    q, k, v = qkv
    q[..., 3], k[..., 3] = math.inf, -k[..., 3].abs()
    k[:, :, ::2, 3] = -math.inf
    assert not te_softmax.attention(q, k, v).any()
    capped = te_softmax.attention(q, k, v, softcap=5.0)
    torch.testing.assert_close(capped, v.mean(2, keepdim=True).expand_as(capped))


def test_infinite_values_stay_in_their_columns(qkv):
    q, k, v = qkv
    wanted = te_softmax.attention(q, k, v)
    for column, value in enumerate([math.inf, -math.inf, math.nan]):
        v[:, :, 77, column] = wanted[..., column] = value
    torch.testing.assert_close(
        te_softmax.attention(q, k, v), wanted, rtol=0, atol=0, equal_nan=True
    )


def test_the_largest_floats_stay_finite(qkv):
    q, k, v = qkv
    q[..., 0], k[..., 0], k[:, :, 9, 0] = LARGEST, 0, 0.5
    v[:, :, 9, :2] = torch.tensor([LARGEST, -LARGEST])
    out = te_softmax.attention(q, k, v)
    torch.testing.assert_close(out, v[:, :, 9:10].expand_as(out), rtol=2**-20, atol=0)
