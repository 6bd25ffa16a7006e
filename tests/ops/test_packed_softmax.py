"""Packed softmax at the lengths where the CUDA kernel changes how threads share a row."""

import math

import pytest
import torch

from support import reference
from te_softmax import packed_softmax
from te_softmax._ops import softmax

SHORT = [1, 7, 8, 9, 31, 32, 33, 0, 64, 96, 128, 159, 160, 161, 288, 319, 320, 321, 384]
LENGTHS = [
    pytest.param(SHORT, id="short"),
    pytest.param([n % 5 for n in range(300)], id="tiny"),
    pytest.param([639, 3, 640, 641, 1280, 1281, 5], id="warps"),
    pytest.param([*SHORT * 9, 2561, 3, 3841], id="mixed"),
    pytest.param([3, 8961, 70], id="widest"),
]


def inputs(lengths, device, dtype):
    scores, grad = torch.randn(2, sum(n * n for n in lengths), device=device, dtype=dtype)
    key_bias = torch.randn(sum(lengths), device=device, dtype=dtype)
    key_bias[::7] = -math.inf
    return scores.clone(), grad.clone(), key_bias


@pytest.mark.gpu
@pytest.mark.parametrize("lengths", LENGTHS)
def test_values_and_gradients(lengths, dtype):
    scores, grad, key_bias = inputs(lengths, "cuda", dtype)
    seqlens = torch.tensor(lengths)
    ours, plain = (
        lambda x, bias, f=f: f(x, seqlens, 1, bias, scale=0.5)
        for f in (packed_softmax, reference.packed_softmax)
    )
    reference.assert_trains_accurately(ours, plain, [scores, key_bias], grad)


@pytest.mark.gpu
@pytest.mark.parametrize("lengths", LENGTHS[:3])
def test_dropout_draws_as_the_cpu_does(lengths, dtype):
    scores, grad, key_bias = inputs(lengths, "cpu", dtype)
    results = []
    for device in ("cpu", "cuda"):
        x, bias = (t.to(device).requires_grad_() for t in (scores * 0.1, key_bias * 0.1))
        call = softmax.DEFAULTS | {"scores": x, "bias": bias, "seqlens": torch.tensor(lengths)}
        call |= {"heads": 1, "seed": torch.tensor([2**40 + 9], device=device), "dropout_p": 0.3}
        out = softmax.call_softmax_dropout(call)[0]
        results.append(
            [t.cpu() for t in (out.detach(), *torch.autograd.grad(out, x, grad.to(device)))]
        )
    assert torch.equal(results[0][0] == 0, results[1][0] == 0)
    for wanted, actual in zip(*results, strict=True):
        assert (actual - wanted).abs().max() <= 4 * torch.finfo(dtype).eps * wanted.abs().max()


def test_a_hidden_key_hides_its_nan(device, dtype):
    scores, grad, key_bias = inputs(SHORT, device, dtype)
    hidden = torch.cat([keys.repeat(len(keys)) for keys in key_bias.isinf().split(SHORT)])
    clean, spoilt = (
        reference.differentiated(lambda x, b: packed_softmax(x, SHORT, 1, b), [x, key_bias], g)
        for x, g in ((scores, grad), (t.masked_fill(hidden, math.nan) for t in (scores, grad)))
    )
    reference.assert_same_results(spoilt, clean)


def test_inputs_that_repeat_one_element(device, dtype):
    repeated = [t[1:2].expand_as(t) for t in inputs(SHORT, device, dtype)]
    results = (
        reference.differentiated(lambda x, b: packed_softmax(x, SHORT, 1, b), [x, bias], grad)
        for x, grad, bias in (repeated, [t.contiguous() for t in repeated])
    )
    reference.assert_same_results(*results)
