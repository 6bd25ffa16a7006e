"""Softmax as torch operators, with autograd. With `seqlens` the layout is packed."""

from typing import Any

import torch
from torch import Tensor

from onnx_ops.ops.table import PACKED_SOFTMAX, SOFTMAX
from te_softmax._runtime import abi, structs
from te_softmax._runtime.eager import with_autograd
from te_softmax._runtime.registry import Call, added_since, defaults_of, define

# Saved programs use these schemas as they are. A new argument comes from the table.
_OPTIONS = "float scale, int left, int right, bool top_left, int heads"
_RELEASED = (
    f"Tensor scores, Tensor? mask, Tensor? bias, Tensor? seqlens, {_OPTIONS}, bool mask_hides"
)
# Sinks have an operator of their own, since their backward pass needs one more result.
_ADDED = added_since(f"{_RELEASED}, Tensor sinks", SOFTMAX, PACKED_SOFTMAX)
DEFAULTS = structs.SOFTMAX.blank | defaults_of(SOFTMAX, PACKED_SOFTMAX, mask_hides=False)


def _forward(call: Call, run: bool) -> Tensor | tuple[Tensor, Tensor]:
    out = torch.empty_like(call["scores"], memory_format=torch.contiguous_format)
    probabilities = None if call["seed"] is None else torch.empty_like(out)
    call["out"], call["probabilities"] = out, probabilities
    call["seqlens_on_host"] = call["seqlens"] is not None and call["seqlens"].is_cpu
    abi.launch("ts_softmax", structs.SOFTMAX, call, run)
    return out if probabilities is None else (out, probabilities)


softmax = define(f"softmax({_RELEASED}{_ADDED}) -> Tensor", DEFAULTS)(_forward)

# The second result is the first before dropout, which the backward pass needs.
softmax_dropout = define(
    f"softmax_dropout({_RELEASED}, Tensor seed, float dropout_p{_ADDED}) -> (Tensor, Tensor)",
    DEFAULTS,
)(_forward)


@define(
    "softmax_backward(Tensor probabilities, Tensor grad, Tensor? seqlens, Tensor? seed, "
    f"SymInt[]? bias_shape, {_OPTIONS}, float dropout_p{_ADDED}) -> (Tensor, Tensor)",
    DEFAULTS,
)
def softmax_backward(call: Call, run: bool) -> tuple[Tensor, Tensor]:
    """The gradient of the scores, and in float32 of a bias of `bias_shape` (else empty)."""
    bias_shape, seqlens = call["bias_shape"], call["seqlens"]
    grad_scores = torch.empty_like(call["probabilities"], memory_format=torch.contiguous_format)
    grad_bias = grad_scores.new_empty(0 if bias_shape is None else bias_shape, dtype=torch.float32)
    if not run:
        return grad_scores, grad_bias
    fields: Call = structs.SOFTMAX_BACKWARD.blank | call
    fields["grad_out"], fields["grad_scores"] = call["grad"], grad_scores
    fields["seqlens_on_host"] = seqlens is not None and seqlens.is_cpu
    if bias_shape is not None:
        fields["grad_logits"] = torch.empty_like(grad_scores, dtype=torch.float32)
        fields["grad_key_bias"] = None if seqlens is None else grad_bias
    abi.launch("ts_softmax_backward", structs.SOFTMAX_BACKWARD, fields)
    if bias_shape is not None and seqlens is None:
        grad_bias = fields["grad_logits"].sum_to_size(grad_bias.shape)
    return grad_scores, grad_bias


def save_for_backward(ctx: Any, call: Call, probabilities: Tensor, bias_learns: bool) -> None:
    ctx.bias_type = (call["bias"].shape, call["bias"].dtype) if bias_learns else None
    call["probabilities"] = probabilities
    softmax_backward.save(ctx, call)


def _save(ctx: Any, call: Call, output: Tensor | tuple[Tensor, Tensor]) -> None:
    if not isinstance(output, Tensor):
        output = output[1]
        ctx.mark_non_differentiable(output)
        ctx.set_materialize_grads(False)
    save_for_backward(ctx, call, output, call["bias"] is not None and softmax.learns(ctx, "bias"))


def gradients(ctx: Any, grad: Tensor) -> Call:
    call = softmax_backward.saved(ctx)
    shape, dtype = ctx.bias_type or (None, None)
    is_dense = call["seqlens"] is None
    # Softmax ignores what is added to a whole row, so summing would give only rounding noise.
    per_row = shape is not None and is_dense and (not shape or shape[-1] == 1)
    # Unscaled, the scores' gradient is the bias's too, and no float32 copy need be written.
    shared = dtype == call["probabilities"].dtype and call["scale"] == 1 and is_dense
    call["grad"], call["bias_shape"] = grad, None if shared or per_row else shape
    grad_scores, grad_bias = _call_backward(call)
    if shape is None:
        grad_bias = None
    elif per_row:
        grad_bias = grad_scores.new_zeros(shape, dtype=dtype)
    else:
        grad_bias = grad_scores.sum_to_size(shape) if shared else grad_bias.to(dtype)
    return {"scores": grad_scores, "bias": grad_bias}


call_softmax = with_autograd(softmax, gradients, _save)
call_softmax_dropout = with_autograd(softmax_dropout, gradients, _save)
_call_backward = with_autograd(softmax_backward)


@define("triangle_slice(Tensor triangle, Tensor scores) -> Tensor", {})
def triangle_slice(call: Call, run: bool) -> Tensor:
    """`triangle[keys - queries : keys, :keys]`. An operator, so that export fixes no length."""
    triangle, scores = call["triangle"], call["scores"]
    queries, keys = scores.shape[-2:]
    if not run:
        return triangle.new_empty((queries, keys))
    if not queries <= keys <= len(triangle):
        raise ValueError(
            f"the scores have {queries} queries and {keys} keys, but NVTE_ONNX_KVCACHE_MAX_SEQ_LEN="
            f"{len(triangle)} needs queries <= keys <= {len(triangle)}; raise it or unset it"
        )
    return triangle[keys - queries : keys, :keys].clone(memory_format=torch.contiguous_format)
