"""Attention as torch operators, with autograd. With offsets the layout is packed."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from onnx_ops.ops.table import ATTENTION, PACKED_ATTENTION
from te_softmax._runtime import abi, private, structs
from te_softmax._runtime.eager import with_autograd
from te_softmax._runtime.registry import Call, added_since, defaults_of, define

# Saved programs use these schemas as they are. A new argument comes from the table.
_RELEASED = (
    "Tensor q, Tensor k, Tensor v, Tensor? mask, Tensor? bias, Tensor? cu_seqlens_q, "
    "Tensor? cu_seqlens_k, Tensor? seed, "
    "float? scale, int left, int right, bool top_left, float softcap, float dropout_p"
)
_ARGUMENTS = _RELEASED + added_since(_RELEASED, ATTENTION, PACKED_ATTENTION)
_RESULTS = "Tensor grad_out, Tensor out, Tensor log_sum_exp"
DEFAULTS = structs.ATTENTION.blank | defaults_of(ATTENTION, PACKED_ATTENTION, scale=None)


def empty_like_rows(rows: Tensor, columns: Tensor) -> Tensor:
    """Like `rows` but for the last axis, so that a transpose back to tokens first is free."""
    if rows.dim() == 0 or columns.dim() == 0:
        return rows.new_empty(0)  # the core says what is wrong
    size = columns.shape[-1]
    if rows.dim() == 4 and private.guard_or_false(rows.stride(1) < rows.stride(2)):
        batch, heads, tokens, _ = rows.shape
        strides = (tokens * heads * size, size, heads * size, 1)
        return rows.new_empty_strided((batch, heads, tokens, size), strides)
    return rows.new_empty((*rows.shape[:-1], size))


def fields(call: Call, **more: Any) -> Call:
    """What the C struct holds."""
    return {**call, **more, "scale": call["scale"] or 0.0, "default_scale": call["scale"] is None}


@define(f"attention({_ARGUMENTS}) -> (Tensor, Tensor)", DEFAULTS)
def attention(call: Call, run: bool) -> tuple[Tensor, Tensor]:
    """The result, and the log-sum-exp that the backward pass needs."""
    q = call["q"]
    rows = q.shape[:3] if call["cu_seqlens_q"] is None else q.shape[:2][::-1]
    out, sums = empty_like_rows(q, call["v"]), q.new_empty((*rows, 2), dtype=torch.float32)
    abi.launch("ts_attention", structs.ATTENTION, fields(call, out=out, log_sum_exp=sums), run)
    return out, sums


def _differentiate(call: Call, qkv: Sequence[Tensor], grad_bias: Tensor | None = None) -> None:
    call = structs.ATTENTION_BACKWARD.blank | call
    call = fields(call, grad_q=qkv[0], grad_k=qkv[1], grad_v=qkv[2], grad_bias=grad_bias)
    call["deterministic"] = torch.are_deterministic_algorithms_enabled()
    abi.launch("ts_attention_backward", structs.ATTENTION_BACKWARD, call)


@define(
    f"attention_backward({_RESULTS}, SymInt[]? bias_shape, {_ARGUMENTS}) -> "
    "(Tensor, Tensor, Tensor, Tensor)",
    DEFAULTS,
)
def attention_backward(call: Call, run: bool) -> tuple[Tensor, ...]:
    """The gradients of q, k, v, and in float32 of a bias of `bias_shape` (else empty)."""
    gradients = [empty_like_rows(call[name], call[name]) for name in "qkv"]
    shape, like = call["bias_shape"], call["log_sum_exp"]
    grad_bias = like.new_empty(0) if shape is None else like.new_zeros(shape)
    if run:
        _differentiate(call, gradients, None if shape is None else grad_bias)
    return *gradients, grad_bias


def unstacked(call: Call) -> Call:
    """`attention`'s arguments for a packed `qkv` of `[tokens, 3, heads, size]`."""
    qkv, offsets = call["qkv"], call["cu_seqlens"]
    parts = {"q": qkv[:, 0], "k": qkv[:, 1], "v": qkv[:, 2]}
    return {**DEFAULTS, **call, **parts, "cu_seqlens_q": offsets, "cu_seqlens_k": offsets}


@define(
    f"stacked_attention_backward({_RESULTS}, Tensor qkv, Tensor cu_seqlens, Tensor? seed, "
    "float dropout_p) -> Tensor",
    {},
)
def stacked_backward(call: Call, run: bool) -> Tensor:
    """All three gradients in one tensor like qkv, with no copy."""
    gradient = call["qkv"].new_empty(call["qkv"].shape)
    if run:
        _differentiate(unstacked(call), gradient.unbind(1))
    return gradient


def _save(ctx: Any, call: Call, output: tuple[Tensor, Tensor]) -> None:
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)
    attention_backward.save(ctx, {**call, "out": output[0], "log_sum_exp": output[1]})


def _shape_to_sum_into(bias: Tensor, q: Tensor) -> Sequence[int] | None:
    if bias.dim() == 0 or bias.shape[-1] == 1:
        return None  # softmax ignores what is added to a whole row
    if bias.dim() == 1 or bias.shape[-2] == 1:
        return (*q.shape[:2], 1, bias.shape[-1])  # small enough for each head to have its own
    return bias.shape


def _backward(ctx: Any, grad: Tensor) -> Call:
    call = attention_backward.saved(ctx)
    bias = call["bias"] if attention.learns(ctx, "bias") else None
    shape = None if bias is None else _shape_to_sum_into(bias, call["q"])
    call["grad_out"], call["bias_shape"] = grad, shape
    grad_q, grad_k, grad_v, sums = _call_backward(call)
    gradients = {"q": grad_q, "k": grad_k, "v": grad_v}
    if bias is not None:
        gradients["bias"] = (
            torch.zeros_like(bias) if shape is None else sums.sum_to_size(bias.shape).to(bias.dtype)
        )
    return gradients


call_attention = with_autograd(attention, _backward, _save)
_call_backward = with_autograd(attention_backward)
call_stacked_backward = with_autograd(stacked_backward)
