"""Sinks, slopes, the log-sum-exp, dense masks, biases, wide heads and pages, against float64."""

import math

import pytest
import torch

import te_softmax
from support import reference
from support.accuracy import check, expected
from support.paths import Path, as_tuple
from support.random_problems import scattered
from support.training import attention_problem, random_like
from support.variants import VARIANTS, blocks, on_each_device
from te_softmax import attention, cached_attention, packed_attention


@on_each_device(VARIANTS)
def test_accuracy(name, dtype, device):
    problem = VARIANTS[name]
    ours, inputs = problem.function(te_softmax), problem.inputs(dtype)
    outputs = Path("torch", device)(ours, *inputs)
    if not problem.learns:
        check(outputs, *expected(problem, inputs, device))
        return
    inputs, incoming = [t.to(device) for t in inputs], random_like(outputs)
    incoming = (
        incoming.to(device) if torch.is_tensor(incoming) else [t.to(device) for t in incoming]
    )
    reference.assert_trains_accurately(ours, problem.function(reference), inputs, incoming)
    # Inference saves nothing for a backward pass, but gives the same bits.
    training = reference.differentiated(ours, inputs, incoming)
    reference.assert_same_results(outputs, training[: len(as_tuple(outputs))])


@on_each_device(
    [
        *("prefill-64-dense-extras", "decode-padded-extras", "general-dense-extras"),
        *("few-rows-invariant", "mask-corners", "mask-random", "mask-chunk", "bias-full"),
        *("bias-float32", "paged-mixed-16", "paged-decode-64", "paged-int64", "paged-invariant"),
        *("paged-size-20-20", "paged-size-192-128", "paged-window-128"),
    ]
)
def test_any_layout_gives_the_same_bits(name, dtype, device):
    """Masks, biases, tables and pages too may be strided, or start at any address."""
    function, inputs = VARIANTS[name].function(te_softmax), VARIANTS[name].inputs(dtype)
    run = Path("torch", device)
    wanted = run(function, *inputs)
    shifted = [torch.cat([t.new_ones(1), t.flatten()])[1:].view(t.shape) for t in inputs]
    for moved in (shifted, scattered(inputs, 1), scattered(inputs, 2)):
        reference.assert_same_results(run(function, *moved), wanted)


@on_each_device(
    ["mask-documents", "mask-corners-odd", "mask-holes-extras", "size-256-256", "bias-full"]
)
def test_gradients_repeat_bit_for_bit(name, dtype, device):
    problem, inputs, incoming = attention_problem(name, device, dtype)
    first, *later = (
        reference.differentiated(problem.function(te_softmax), inputs, incoming) for _ in range(3)
    )
    for results in later:
        reference.assert_same_results(results, first)


@pytest.mark.parametrize("hidden_by", ["mask", "bias"])
@pytest.mark.parametrize(("queries", "size"), [(3, 64), (200, 64), (200, 128), (40, 20)])
def test_hidden_keys_may_hold_nan(hidden_by, queries, size, dtype, device):
    q, k, v = (torch.randn(1, 2, n, size, device=device).to(dtype) for n in (queries, 400, 400))
    hidden = (torch.rand(400) < 0.1) | (torch.arange(400) // 128 == 1)
    mask = (blocks(queries, 400, share=0.7) & ~hidden).to(device)
    options = {"mask": mask} if hidden_by == "mask" else {"bias": mask.to(dtype).log()}
    spoilt = k.masked_fill(hidden[:, None].to(device), math.nan)
    reference.assert_same_bits(attention(q, spoilt, v, **options), attention(q, k, v, **options))


def test_tiles_that_a_dense_mask_hides_are_not_read(dtype, device):
    """A NaN value that was multiplied by its weight of 0 would show in the other document."""
    q, k, v, incoming = torch.randn(4, 1, 1, 768, 64, device=device).to(dtype)
    second = torch.arange(768, device=device)[:, None] >= 384
    spoilt = [t.masked_fill(second, math.nan) for t in (q, k, v)]
    results = [
        [
            t[:, :, :384]
            for t in reference.differentiated(attention, [*qkv, second == second.T], incoming)
        ]
        for qkv in ((q, k, v), spoilt)
    ]
    reference.assert_same_results(*results)


@pytest.mark.parametrize("invariant", [False, True])
@pytest.mark.parametrize("queries", [1, 40])
@pytest.mark.parametrize(("keys", "v_size"), [(0, 16), (50, 0), (0, 0)])
def test_lse_and_sinks_without_keys_or_values(keys, v_size, queries, invariant, dtype, device):
    shapes = [(2, 8, queries, 16), (2, 2, keys, 16), (2, 2, keys, v_size), (8,)]
    inputs = [torch.randn(shape, device=device).to(dtype) for shape in shapes]

    def with_module(module):
        def call(q, k, v, sinks):
            return module.attention(q, k, v, sinks=sinks, return_lse=True, invariant=invariant)

        return call

    ours, plain = with_module(te_softmax), with_module(reference)
    out, lse = ours(*inputs)
    assert not out.any()
    reference.assert_accurate(lse, plain(*inputs)[1], plain(*reference.in_float64(inputs))[1])
    reference.assert_trains_accurately(ours, plain, inputs, random_like((out, lse)))


def test_lse_of_a_cache_without_values(dtype, device):
    q, k, k_cache = (torch.randn(2, 2, n, 16, device=device).to(dtype) for n in (1, 1, 90))
    inputs = [q, k, k[..., :0], k_cache, k_cache[..., :0], torch.tensor([89, 3], device=device)]
    plain, truth = (
        reference.cached_attention(*(t.clone() for t in tensors), return_lse=True)[1]
        for tensors in (inputs, reference.in_float64(inputs))
    )
    reference.assert_accurate(cached_attention(*inputs, return_lse=True)[1], plain, truth)


def test_only_the_lse_is_used(dtype, device):
    """Also with every weight dropped, since dropout comes after the denominator."""
    problem, inputs, (_, incoming) = attention_problem("prefill-64-lse", device, dtype)

    def lse_of(module, **more):
        return lambda q, k: problem.function(module, **more)(q, k, inputs[2].to(q))[1]

    for dropout_p in (0.0, 1.0):
        ours = lse_of(te_softmax, dropout_p=dropout_p)
        reference.assert_trains_accurately(ours, lse_of(reference), inputs[:2], incoming)


@pytest.mark.parametrize("shape", [(1, 1), (37, 1), (5, 1, 1), (3, 1, 37, 1)])
def test_a_row_bias_learns_the_same_from_any_layout_of_the_lse_gradient(shape, device):
    q, bias = torch.randn(3, 5, 37, 16, device=device), torch.randn(shape, device=device)
    incoming = torch.randn(37, 5, 3, device=device).permute(2, 1, 0)

    def lse(bias):
        return attention(q, q, q, bias=bias, return_lse=True)[1]

    _, strided = reference.differentiated(lse, [bias], incoming)
    _, dense = reference.differentiated(lse, [bias], incoming.contiguous())
    reference.assert_same_bits(strided, dense)
    torch.testing.assert_close(dense, incoming.contiguous()[..., None].sum_to_size(shape))


@pytest.mark.parametrize("kind", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_sinks_and_slopes_of_any_type_and_stride(kind, device):
    q, offsets = torch.randn(30, 4, 16, device=device), torch.tensor([0, 9, 30], device=device)
    both = torch.rand(4, 2, device=device).to(kind)
    for sinks, slopes in (both.T, both[:1].T.expand(2, 4)):
        actual, wanted = (
            packed_attention(q, q, q, offsets, sinks=a, alibi_slopes=b)
            for a, b in ((sinks, slopes), (sinks.float().contiguous(), slopes.float().contiguous()))
        )
        reference.assert_same_bits(actual, wanted)
