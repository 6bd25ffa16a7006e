"""Attention as torch operators, with autograd. With offsets the layout is packed."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from onnx_ops.ops.table import ATTENTION, PACKED_ATTENTION
from te_softmax._ops.arguments import slopes_cannot_learn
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
_BACKWARD = f"{_RESULTS}, SymInt[]? bias_shape, {_ARGUMENTS}"
DEFAULTS = structs.ATTENTION.blank | defaults_of(ATTENTION, PACKED_ATTENTION, scale=None)


def empty_like_rows(rows: Tensor, columns: Tensor) -> Tensor:
    """Like `rows` but for the last axis, so that a transpose back to tokens first is free."""
    shape, of_columns = rows.shape, columns.shape
    if not shape or not of_columns:
        return rows.new_empty(0)  # the core says what is wrong
    size = of_columns[-1]
    if len(shape) != 4:
        return rows.new_empty(*shape[:-1], size)
    (batch, heads, tokens, _), (_, head_stride, token_stride, _) = shape, rows.stride()
    if private.guard_or_false(head_stride < token_stride):
        strides = (tokens * heads * size, size, heads * size, 1)
        return rows.new_empty_strided((batch, heads, tokens, size), strides)
    return rows.new_empty(batch, heads, tokens, size)


def empty_lse(q: Tensor) -> Tensor:
    return q.new_empty(q.shape[:-1], dtype=torch.float32)


def fields(call: Call, out: Tensor, lse: Tensor | None = None) -> Call:
    """What the C struct holds."""
    call = call.copy()
    call["out"], call["lse"] = out, lse
    if call["scale"] is None:
        call["scale"], call["default_scale"] = 0.0, True
    return call


def _forward(call: Call, run: bool, lse: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """The result, and the log-sum-exp in the two parts that the backward pass needs."""
    q = call["q"]
    rows = q.shape[:3] if call["cu_seqlens_q"] is None else q.shape[:2][::-1]
    out, sums = empty_like_rows(q, call["v"]), q.new_empty(*rows, 2, dtype=torch.float32)
    call = fields(call, out, lse)
    call["log_sum_exp"] = sums
    abi.launch("ts_attention", structs.ATTENTION, call, run)
    return out, sums


attention = define(f"attention({_ARGUMENTS}) -> (Tensor, Tensor)", DEFAULTS)(_forward)


@define(f"attention_with_lse({_ARGUMENTS}) -> (Tensor, Tensor, Tensor)", DEFAULTS)
def attention_with_lse(call: Call, run: bool) -> tuple[Tensor, ...]:
    lse = empty_lse(call["q"])
    out, sums = _forward(call, run, lse)
    return out, lse, sums


def _differentiate(call: Call, qkv: Sequence[Tensor], grad_bias: Tensor | None = None) -> None:
    call = fields(structs.ATTENTION_BACKWARD.blank | call, call["out"])
    call["grad_q"], call["grad_k"], call["grad_v"] = qkv
    call["grad_bias"] = grad_bias
    call["deterministic"] = torch.are_deterministic_algorithms_enabled()
    abi.launch("ts_attention_backward", structs.ATTENTION_BACKWARD, call)


@define(f"attention_backward({_BACKWARD}) -> (Tensor, Tensor, Tensor, Tensor)", DEFAULTS)
def attention_backward(call: Call, run: bool) -> tuple[Tensor, ...]:
    """The gradients of q, k, v, and in float32 of a bias of `bias_shape` (else empty)."""
    gradients = [empty_like_rows(call[name], call[name]) for name in "qkv"]
    shape, like = call["bias_shape"], call["log_sum_exp"]
    grad_bias = like.new_empty(0) if shape is None else like.new_zeros(shape)
    if run:
        _differentiate(call, gradients, None if shape is None else grad_bias)
    return *gradients, grad_bias


@define(
    f"attention_full_backward(Tensor? grad_lse, bool with_sink_terms, {_BACKWARD}) -> "
    "(Tensor, Tensor, Tensor, Tensor, Tensor)",
    DEFAULTS,
)
def full_backward(call: Call, run: bool) -> tuple[Tensor, ...]:
    """Also takes the gradient of the lse, and gives each row's term of the sinks' (else empty)."""
    terms = empty_lse(call["q"]) if call["with_sink_terms"] else None
    gradients = attention_backward.body({**call, "grad_sinks": terms}, run)
    return *gradients, call["log_sum_exp"].new_empty(0) if terms is None else terms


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


def _save(ctx: Any, call: Call, output: tuple[Tensor, ...]) -> None:
    ctx.mark_non_differentiable(output[-1])
    ctx.set_materialize_grads(False)
    attention_backward.save(ctx, {**call, "out": output[0], "log_sum_exp": output[-1]})


def _shape_to_sum_into(bias: Tensor, q: Tensor) -> Sequence[int] | None:
    if bias.dim() == 0 or bias.shape[-1] == 1:
        return None  # it shifts whole rows, which needs no kernel
    if bias.dim() == 1 or bias.shape[-2] == 1:
        return (*q.shape[:2], 1, bias.shape[-1])  # small enough for each head to have its own
    return bias.shape


def _gradient_of_shifts(call: Call, grad_lse: Tensor | None, sink_terms: Tensor | None) -> Tensor:
    """Of a bias that is the same for all keys. Shifting a row and its sink moves only the lse."""
    bias = call["bias"]
    if grad_lse is None and sink_terms is None:
        return torch.zeros_like(bias)
    moved = 0.0 if grad_lse is None else grad_lse * (call["log_sum_exp"][..., 1] != 0)
    per_row: Any = moved if sink_terms is None else moved - sink_terms
    # torch adds in the order of memory, which would be that of grad_lse.
    return per_row.contiguous()[..., None].sum_to_size(bias.shape).to(bias.dtype)


def _backward(ctx: Any, grad: Tensor | None, grad_lse: Tensor | None = None) -> Call:
    call = attention_backward.saved(ctx)
    if call["alibi_slopes"] is not None and attention.learns(ctx, "alibi_slopes"):
        raise slopes_cannot_learn()
    bias = call["bias"] if call["bias"] is not None and attention.learns(ctx, "bias") else None
    shape = None if bias is None else _shape_to_sum_into(bias, call["q"])
    call["grad_out"] = torch.zeros_like(call["out"]) if grad is None else grad
    call["bias_shape"] = shape
    shifts_rows = bias is not None and shape is None
    with_terms = call["sinks"] is not None and (attention.learns(ctx, "sinks") or shifts_rows)
    if grad_lse is None and not with_terms:
        grad_q, grad_k, grad_v, sums = _call_backward(call)
    else:
        call["grad_lse"], call["with_sink_terms"] = grad_lse, with_terms
        grad_q, grad_k, grad_v, sums, terms = _call_full_backward(call)
    gradients = {"q": grad_q, "k": grad_k, "v": grad_v}
    if with_terms:
        gradients["sinks"] = terms.sum((0, 2) if terms.dim() == 3 else 0).to(call["sinks"].dtype)
    if shifts_rows:
        gradients["bias"] = _gradient_of_shifts(call, grad_lse, terms if with_terms else None)
    elif bias is not None:
        gradients["bias"] = sums.sum_to_size(bias.shape).to(bias.dtype)
    return gradients


call_attention = with_autograd(attention, _backward, _save)
call_attention_with_lse = with_autograd(attention_with_lse, _backward, _save, differentiable=2)
_call_backward = with_autograd(attention_backward)
_call_full_backward = with_autograd(full_backward)
call_stacked_backward = with_autograd(stacked_backward)
