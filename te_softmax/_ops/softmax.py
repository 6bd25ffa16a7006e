"""Softmax as torch operators, with autograd. With `seqlens` the layout is packed."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from te_softmax._runtime import abi
from te_softmax._runtime.eager import with_autograd
from te_softmax._runtime.registry import define

_TENSORS = "Tensor scores, Tensor? mask, Tensor? bias, Tensor? seqlens"
_OPTIONS = "float scale, int left, int right, bool top_left, int heads"


def _forward(
    run: bool,
    scores: Tensor,
    mask: Tensor | None,
    bias: Tensor | None,
    seqlens: Tensor | None,
    scale: float,
    left: int,
    right: int,
    top_left: bool,
    heads: int,
    mask_hides: bool,
    seed: Tensor | None = None,
    dropout_p: float = 0.0,
) -> Tensor | tuple[Tensor, Tensor]:
    out = torch.empty_like(scores, memory_format=torch.contiguous_format)
    probabilities = None if seed is None else torch.empty_like(out)
    tensors = {
        "scores": scores,
        "mask": mask,
        "bias": bias,
        "out": out,
        "probabilities": probabilities,
        "seqlens": seqlens,
        "seed": seed,
    }
    abi.softmax(tensors, (left, right, top_left), heads, scale, dropout_p, mask_hides, run)
    return out if probabilities is None else (out, probabilities)


softmax = define(f"softmax({_TENSORS}, {_OPTIONS}, bool mask_hides) -> Tensor")(_forward)

# The second result is the first before dropout, which the backward pass needs.
softmax_dropout = define(
    f"softmax_dropout({_TENSORS}, {_OPTIONS}, bool mask_hides, Tensor seed, float dropout_p) -> "
    "(Tensor, Tensor)"
)(_forward)


@define(
    "softmax_backward(Tensor probabilities, Tensor grad, Tensor? seqlens, Tensor? seed, "
    f"SymInt[]? bias_shape, {_OPTIONS}, float dropout_p) -> (Tensor, Tensor)"
)
def softmax_backward(
    run: bool,
    probabilities: Tensor,
    grad: Tensor,
    seqlens: Tensor | None,
    seed: Tensor | None,
    bias_shape: Sequence[int] | None,
    scale: float,
    left: int,
    right: int,
    top_left: bool,
    heads: int,
    dropout_p: float,
) -> tuple[Tensor, Tensor]:
    """The gradient of the scores, and in float32 of a bias of `bias_shape` (else empty)."""
    grad_scores = torch.empty_like(probabilities, memory_format=torch.contiguous_format)
    grad_bias = probabilities.new_empty(
        (0,) if bias_shape is None else bias_shape, dtype=torch.float32
    )
    if not run:
        return grad_scores, grad_bias
    grad_logits = None if bias_shape is None else torch.empty_like(grad_scores, dtype=torch.float32)
    tensors = {
        "probabilities": probabilities,
        "grad": grad,
        "grad_scores": grad_scores,
        "grad_logits": grad_logits,
        "grad_key_bias": grad_bias if seqlens is not None and bias_shape is not None else None,
        "seqlens": seqlens,
        "seed": seed,
    }
    abi.softmax_backward(tensors, (left, right, top_left), heads, scale, dropout_p)
    if grad_logits is not None and seqlens is None:
        grad_bias = grad_logits.sum_to_size(grad_bias.shape)
    return grad_scores, grad_bias


def save_for_backward(
    ctx: Any, inputs: Sequence[Any], probabilities: Tensor, bias_learns: bool
) -> None:
    """`inputs` are the arguments of `softmax` or `softmax_dropout`."""
    bias, seqlens, ctx.options = inputs[2], inputs[3], inputs[4:9]
    seed, ctx.dropout_p = inputs[10:] or (None, 0.0)
    ctx.bias_type = (bias.shape, bias.dtype) if bias_learns else None
    ctx.save_for_backward(probabilities, seqlens, seed)


def _save(ctx: Any, inputs: Sequence[Any], output: Tensor | tuple[Tensor, Tensor]) -> None:
    if not isinstance(output, Tensor):
        output = output[1]
        ctx.mark_non_differentiable(output)
        ctx.set_materialize_grads(False)
    save_for_backward(ctx, inputs, output, ctx.needs_input_grad[2])


def gradients(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None]:
    """The gradients of the scores and the bias."""
    probabilities, seqlens, seed = ctx.saved_tensors
    shape, dtype = ctx.bias_type or (None, None)
    # Softmax ignores what is added to a whole row, so summing would give only rounding noise.
    per_row = shape is not None and seqlens is None and (not shape or shape[-1] == 1)
    # Unscaled, the scores' gradient is the bias's too, and no float32 copy need be written.
    shared = dtype == probabilities.dtype and ctx.options[0] == 1 and seqlens is None
    grad_scores, grad_bias = _call_backward(
        probabilities,
        grad,
        seqlens,
        seed,
        None if shared or per_row else shape,
        *ctx.options,
        ctx.dropout_p,
    )
    if shape is None:
        return grad_scores, None
    if per_row:
        return grad_scores, grad_scores.new_zeros(shape, dtype=dtype)
    return grad_scores, grad_scores.sum_to_size(shape) if shared else grad_bias.to(dtype)


def _backward(ctx: Any, grad: Tensor | None, *_: Tensor | None) -> tuple[Tensor | None, ...]:
    grad_scores, grad_bias = (None, None) if grad is None else gradients(ctx, grad)
    return grad_scores, None, grad_bias, *[None] * (len(ctx.needs_input_grad) - 3)


call_softmax = with_autograd(softmax, _backward, _save)
call_softmax_dropout = with_autograd(softmax_dropout, _backward, _save)
_call_backward = with_autograd(softmax_backward)


@define("triangle_slice(Tensor triangle, Tensor scores) -> Tensor")
def triangle_slice(run: bool, triangle: Tensor, scores: Tensor) -> Tensor:
    """`triangle[keys - queries : keys, :keys]`. An operator, so that export fixes no length."""
    queries, keys = scores.shape[-2:]
    if not run:
        return triangle.new_empty((queries, keys))
    if not queries <= keys <= len(triangle):
        raise ValueError(
            f"the scores have {queries} queries and {keys} keys, but NVTE_ONNX_KVCACHE_MAX_SEQ_LEN="
            f"{len(triangle)} needs queries <= keys <= {len(triangle)}; raise it or unset it"
        )
    return triangle[keys - queries : keys, :keys].clone(memory_format=torch.contiguous_format)
