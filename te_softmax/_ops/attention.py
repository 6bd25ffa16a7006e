"""Attention as torch operators, with autograd. With offsets the layout is packed."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_or_false

from te_softmax._ops.arguments import FULL, Band
from te_softmax._runtime import abi
from te_softmax._runtime.eager import with_autograd
from te_softmax._runtime.registry import define

_TENSORS = ("q", "k", "v", "mask", "bias", "cu_seqlens_q", "cu_seqlens_k", "seed")
_ARGUMENTS = (
    "Tensor q, Tensor k, Tensor v, Tensor? mask, Tensor? bias, Tensor? cu_seqlens_q, "
    "Tensor? cu_seqlens_k, Tensor? seed, "
    "float? scale, int left, int right, bool top_left, float softcap, float dropout_p"
)
_RESULTS = "Tensor grad_out, Tensor out, Tensor log_sum_exp"


def empty_like_rows(rows: Tensor, columns: Tensor) -> Tensor:
    """Like `rows` but for the last axis, so that a transpose back to tokens first is free."""
    if rows.dim() == 0 or columns.dim() == 0:
        return rows.new_empty(0)  # the core says what is wrong
    size = columns.shape[-1]
    if rows.dim() == 4 and guard_or_false(rows.stride(1) < rows.stride(2)):
        batch, heads, tokens, _ = rows.shape
        strides = (tokens * heads * size, size, heads * size, 1)
        return rows.new_empty_strided((batch, heads, tokens, size), strides)
    return rows.new_empty((*rows.shape[:-1], size))


def _split(arguments: Sequence[Any]) -> tuple[dict[str, Any], tuple[Band, Any, float, float]]:
    *tensors, scale, left, right, top_left, softcap, dropout_p = arguments
    options = Band(left, right, top_left), scale, softcap, dropout_p
    return dict(zip(_TENSORS, tensors, strict=True)), options


@define(f"attention({_ARGUMENTS}) -> (Tensor, Tensor)")
def attention(run: bool, *arguments: Any) -> tuple[Tensor, Tensor]:
    """The result, and the log-sum-exp that the backward pass needs."""
    tensors, options = _split(arguments)
    q = tensors["q"]
    rows = q.shape[:3] if tensors["cu_seqlens_q"] is None else q.shape[:2][::-1]
    out = empty_like_rows(q, tensors["v"])
    log_sum_exp = q.new_empty((*rows, 2), dtype=torch.float32)
    abi.attention(tensors | {"out": out, "log_sum_exp": log_sum_exp}, *options, run)
    return out, log_sum_exp


def _differentiate(
    results: Sequence[Tensor], arguments: Sequence[Any], gradients: Sequence[Tensor | None]
) -> None:
    tensors, options = _split(arguments)
    names = ("grad_out", "out", "log_sum_exp", "grad_q", "grad_k", "grad_v", "grad_bias")
    tensors.update(zip(names, (*results, *gradients), strict=True))
    abi.attention_backward(tensors, *options)


@define(
    f"attention_backward({_RESULTS}, SymInt[]? bias_shape, {_ARGUMENTS}) -> "
    "(Tensor, Tensor, Tensor, Tensor)"
)
def attention_backward(run: bool, *given: Any) -> tuple[Tensor, ...]:
    """The gradients of q, k, v, and in float32 of a bias of `bias_shape` (else empty)."""
    results, bias_shape, arguments = given[:3], given[3], given[4:]
    gradients = [empty_like_rows(t, t) for t in arguments[:3]]
    grad_bias = results[2].new_empty(0) if bias_shape is None else results[2].new_zeros(bias_shape)
    if run:
        _differentiate(results, arguments, [*gradients, None if bias_shape is None else grad_bias])
    return *gradients, grad_bias


def stacked_arguments(
    qkv: Tensor, cu_seqlens: Tensor, seed: Tensor | None, dropout_p: float
) -> tuple[Any, ...]:
    """`attention`'s arguments for packed `[tokens, 3, heads, size]`."""
    q, k, v = qkv[:, 0], qkv[:, 1], qkv[:, 2]
    return q, k, v, None, None, cu_seqlens, cu_seqlens, seed, None, *FULL, 0.0, dropout_p


@define(
    f"stacked_attention_backward({_RESULTS}, Tensor qkv, Tensor cu_seqlens, Tensor? seed, "
    "float dropout_p) -> Tensor"
)
def stacked_attention_backward(run: bool, *given: Any) -> Tensor:
    """All three gradients in one tensor like qkv, with no copy."""
    gradient = given[3].new_empty(given[3].shape)
    if run:
        _differentiate(given[:3], stacked_arguments(*given[3:]), [*gradient.unbind(1), None])
    return gradient


def _save(ctx: Any, inputs: Sequence[Any], output: tuple[Tensor, Tensor]) -> None:
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*output, *inputs[: len(_TENSORS)])
    ctx.options = inputs[len(_TENSORS) :]


def _shape_to_sum_into(bias: Tensor, q: Tensor) -> Sequence[int] | None:
    if bias.dim() == 0 or bias.shape[-1] == 1:
        return None  # softmax ignores what is added to a whole row
    if bias.dim() == 1 or bias.shape[-2] == 1:
        return (*q.shape[:2], 1, bias.shape[-1])  # small enough for each head to have its own
    return bias.shape


def _backward(ctx: Any, grad: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
    gradients: list[Tensor | None] = [None] * len(ctx.needs_input_grad)
    if grad is None:
        return tuple(gradients)
    out, log_sum_exp, *tensors = ctx.saved_tensors
    bias = tensors[4] if ctx.needs_input_grad[4] else None
    shape = None if bias is None else _shape_to_sum_into(bias, tensors[0])
    *gradients[:3], sums = _call_backward(grad, out, log_sum_exp, shape, *tensors, *ctx.options)
    if bias is not None:
        gradients[4] = (
            torch.zeros_like(bias) if shape is None else sums.sum_to_size(bias.shape).to(bias.dtype)
        )
    return tuple(gradients)


call_attention = with_autograd(attention, _backward, _save)
_call_backward = with_autograd(attention_backward)
call_stacked_backward = with_autograd(stacked_attention_backward)
