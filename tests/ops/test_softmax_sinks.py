"""Sinks in the softmax kernels, called through the C API."""

import math

import pytest
import torch

from support import reference
from te_softmax._ops.softmax import DEFAULTS
from te_softmax._runtime import abi, structs

SCALE = 0.5
OPTIONS = DEFAULTS | {"scale": SCALE}


def per_row(scores):
    return scores.new_full(scores.shape[:-1], math.nan, dtype=torch.float32)


def forward(scores, sinks, **more):
    out, probabilities = torch.empty_like(scores), torch.empty_like(scores)
    call = OPTIONS | {"scores": scores, "sinks": sinks, "sink_weights": per_row(scores)}
    call |= {"out": out, "probabilities": probabilities} | more
    abi.launch("ts_softmax", structs.SOFTMAX, call)
    return call


def backward(call, grad):
    grad_scores, grad_sinks = torch.empty_like(grad), per_row(grad)
    call = structs.SOFTMAX_BACKWARD.blank | call
    call |= {"grad_out": grad, "grad_scores": grad_scores, "grad_sinks": grad_sinks}
    abi.launch("ts_softmax_backward", structs.SOFTMAX_BACKWARD, call)
    return grad_scores, grad_sinks


def plain(scores, sinks, mask, factors):
    """Each row has a sink of its own."""
    logits = torch.cat([(scores * SCALE).masked_fill(~mask, -math.inf), sinks[..., None]], -1)
    return logits.softmax(-1)[..., :-1] * factors.to(scores.dtype)


@pytest.mark.parametrize("dropout_p", [0.0, 0.5])
@pytest.mark.parametrize("width", [1, 37, 1500, 40001])
def test_values_and_gradients(width, dropout_p, device, dtype):
    scores, grad = torch.randn(2, 2, 3, 3, width, device=device).to(dtype)
    mask = torch.rand(2, 1, 3, width, device=device) < 0.8
    mask[0, 0, 1] = False
    sinks = (torch.tensor([-3.0, 0.0, 2.0], device=device) + math.log(width)).to(dtype)
    dropout = {"dropout_p": dropout_p, "seed": torch.tensor([5], device=device)}
    call = forward(scores, sinks, mask=mask, **dropout)
    kept = forward(torch.zeros_like(scores, dtype=torch.float32), sinks, **dropout)["out"] != 0

    def wanted(dtype):
        inputs = [scores.to(dtype), sinks[:, None].expand(2, 3, 3).to(dtype), mask]
        return reference.differentiated(lambda *t: plain(*t, kept / (1 - dropout_p)), inputs, grad)

    grad_scores, grad_sinks = backward(call, grad)
    actual = call["out"], grad_scores, grad_sinks.to(dtype)
    for results in zip(actual, wanted(dtype), wanted(torch.float64), (2, 3, 3), strict=True):
        reference.assert_accurate(*results)


@pytest.mark.parametrize("sink_type", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_a_faint_sink_keeps_its_precision(sink_type, device):
    scores = torch.zeros(2, 4, 100, device=device, dtype=torch.bfloat16)
    sinks = torch.tensor([-20.0, 7.0, -9.0], device=device, dtype=sink_type)[::2]
    call = forward(scores, sinks)
    weights = (sinks.double().exp() / (100 + sinks.double().exp())).float()[:, None].expand(2, 4)
    torch.testing.assert_close(call["sink_weights"], weights, rtol=1e-5, atol=0)
    _, grad_sinks = backward(call, torch.ones_like(scores))
    torch.testing.assert_close(grad_sinks, -weights * (1 - weights), rtol=1e-5, atol=0)


def test_a_sink_of_minus_infinity_is_no_sink(device):
    scores, grad = torch.randn(2, 1, 3, 9, device=device)
    scores[0, 1] = -math.inf
    call = forward(scores, torch.tensor([-math.inf], device=device))
    without = forward(scores, None, sink_weights=None)
    reference.assert_same_bits(call["out"], without["out"])
    assert not call["sink_weights"].any() and not backward(call, grad)[1].any()


@pytest.mark.parametrize(
    ("shape", "sinks", "more", "message"),
    [
        ((2, 3, 4), torch.zeros(3), {}, r"sinks has shape \[3\]; expected \[2\]"),
        ((2, 3, 4), torch.zeros(2, 1), {}, "one for each head"),
        ((2, 3, 4), torch.zeros(2, dtype=torch.int64), {}, "cast it to floating point"),
        ((3, 4), torch.zeros(1), {}, "heads, queries, keys"),
        ((4,), torch.zeros(1), {"seqlens": torch.tensor([2]), "heads": 1}, "takes no sinks"),
        ((2, 3, 4), None, {}, "sink_weights needs sinks"),
        ((2, 3, 4), torch.zeros(2), {"sink_weights": torch.zeros(2, 4)}, "for each row"),
    ],
)
def test_bad_sinks_are_refused(shape, sinks, more, message):
    with pytest.raises((ValueError, TypeError), match=message):
        forward(torch.zeros(shape), sinks, **more)
