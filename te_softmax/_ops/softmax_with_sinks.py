"""Softmax with one more logit for each head, which takes weight but has no column."""

from typing import Any

import torch
from torch import Tensor

from te_softmax._ops import softmax
from te_softmax._runtime.eager import with_autograd
from te_softmax._runtime.registry import Call, define

_OPTIONS = "float scale, int left, int right, bool top_left"


@define(
    f"softmax_with_sinks(Tensor scores, Tensor? mask, Tensor sinks, {_OPTIONS}, bool mask_hides) "
    "-> (Tensor, Tensor)",
    softmax.DEFAULTS,
)
def softmax_with_sinks(call: Call, run: bool) -> tuple[Tensor, Tensor]:
    """The weights, and that of each row's sink, which the backward pass needs."""
    scores = call["scores"]
    make = scores.new_empty if scores.numel() else scores.new_zeros  # no keys, no kernel
    call["sink_weights"] = make(scores.shape[:-1], dtype=torch.float32)
    return softmax.softmax.body(call, run), call["sink_weights"]


@define(
    "softmax_with_sinks_backward(Tensor probabilities, Tensor sink_weights, Tensor grad, "
    f"{_OPTIONS}) -> (Tensor, Tensor)",
    {},
)
def backward(call: Call, run: bool) -> tuple[Tensor, Tensor]:
    """The gradient of the scores, and each row's term of that of its sink."""
    make = torch.empty_like if call["grad"].numel() else torch.zeros_like
    terms = make(call["sink_weights"])
    call = {**softmax.DEFAULTS, **call, "bias_shape": None, "grad_sinks": terms}
    return softmax.softmax_backward.body(call, run)[0], terms


def _save(ctx: Any, call: Call, output: tuple[Tensor, Tensor]) -> None:
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)
    backward.save(ctx, {**call, "probabilities": output[0], "sink_weights": output[1]})


def _gradients(ctx: Any, grad: Tensor) -> Call:
    grad_scores, terms = _call_backward({**backward.saved(ctx), "grad": grad})
    if not softmax_with_sinks.learns(ctx, "sinks"):
        return {"scores": grad_scores}
    return {"scores": grad_scores, "sinks": terms.sum((*range(terms.dim() - 2), -1))}


call_softmax_with_sinks = with_autograd(softmax_with_sinks, _gradients, _save)
_call_backward = with_autograd(backward)
