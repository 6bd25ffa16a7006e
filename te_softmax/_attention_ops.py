"""Attention, with and without a cache, as torch operators."""

import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_or_false

from te_softmax import _native, _plain
from te_softmax._arguments import Band
from te_softmax._registry import NAMESPACE, define, library
from te_softmax._softmax_ops import refuse_second_derivative

_ARGUMENTS = (
    "Tensor q, Tensor k, Tensor v, Tensor? mask, Tensor? bias, "
    "float? scale, int left, int right, bool top_left, float softcap"
)
_CACHED_ARGUMENTS = (
    "Tensor q, Tensor k, Tensor v, Tensor{} k_cache, Tensor{} v_cache, Tensor lengths, "
    "Tensor? mask, Tensor? bias, float? scale, int left, float softcap"
)
_IN_PLACE_ARGUMENTS = _CACHED_ARGUMENTS.format("(a!)", "(b!)")


def _empty_output(q: Tensor, v: Tensor) -> Tensor:
    """Laid out like q, so that the transpose back to `[batch, tokens, heads, size]` is free."""
    if q.dim() != 4 or v.dim() != 4:
        return q.new_empty(0)  # the core says what is wrong
    batch, heads, queries, _ = q.shape
    size = v.shape[3]
    if guard_or_false(q.stride(1) < q.stride(2)):
        strides = (queries * heads * size, size, heads * size, 1)
        return q.new_empty_strided((batch, heads, queries, size), strides)
    return q.new_empty((batch, heads, queries, size))


def _attend(
    run: bool, inputs: Sequence[Tensor | None], band: Band, scale: float | None, softcap: float
) -> Tensor:
    names = ("q", "k", "v", "k_cache", "v_cache", "lengths", "mask", "bias")
    tensors: dict[str, Any] = dict(zip(names, inputs, strict=True))
    out = tensors["out"] = _empty_output(tensors["q"], tensors["v"])
    _native.attention(tensors, band, scale, softcap, run)
    return out


@define(f"attention({_ARGUMENTS}) -> Tensor")
def attention(
    run: bool,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    bias: Tensor | None,
    scale: float | None,
    left: int,
    right: int,
    top_left: bool,
    softcap: float,
) -> Tensor:
    return _attend(
        run, (q, k, v, None, None, None, mask, bias), Band(left, right, top_left), scale, softcap
    )


@define(f"attention_backward(Tensor grad, {_ARGUMENTS}) -> (Tensor, Tensor, Tensor, Tensor)")
def attention_backward(run: bool, grad: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    q, k, v, mask, bias, scale, left, right, top_left, softcap = arguments
    results = tuple(q.new_empty(0) if t is None else t.new_empty(t.shape) for t in (q, k, v, bias))
    if run:
        warnings.warn(
            "te_softmax.attention has no fused backward kernel: its gradients are computed in "
            "plain "
            "PyTorch, which is slower and stores the score matrix",
            stacklevel=1,
        )
        grads = _plain.attention_backward(
            grad, q, k, v, mask, bias, scale, Band(left, right, top_left), softcap
        )
        for result, value in zip(results[: 3 if bias is None else 4], grads, strict=False):
            result.copy_(value.sum_to_size(result.shape))
        if bias is not None and bias.shape[-1:] in ((), (1,)):
            results[3].zero_()  # softmax ignores what is added to a whole row
    return results


def _save(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:5])
    ctx.options = inputs[5:]


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    *grads, grad_bias = attention_backward(grad, *ctx.saved_tensors, *ctx.options)
    return *grads, None, grad_bias if ctx.needs_input_grad[4] else None, *[None] * len(ctx.options)


torch.library.register_autograd(attention, _backward, setup_context=_save, lib=library)
torch.library.register_autograd(attention_backward, refuse_second_derivative, lib=library)


@define(f"cached_attention_kernel({_IN_PLACE_ARGUMENTS}) -> Tensor")
def cached_attention_kernel(run: bool, *arguments: Any) -> Tensor:
    *inputs, scale, left, softcap = arguments
    out = _attend(run, inputs, Band(left, 0), scale, softcap)
    if run:
        torch.autograd.graph.increment_version(inputs[3:5])
    return out


@define(
    f"cached_attention_functional({_CACHED_ARGUMENTS.format('', '')}) -> (Tensor, Tensor, Tensor)"
)
def cached_attention_functional(run: bool, *arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    """What the exporters see, since ONNX has no writes in place: the output and both new caches."""
    q, k, v, k_cache, v_cache, lengths, mask, bias, scale, left, softcap = arguments
    caches = [cache.clone(memory_format=torch.contiguous_format) for cache in (k_cache, v_cache)]
    out = _attend(run, (q, k, v, *caches, lengths, mask, bias), Band(left, 0), scale, softcap)
    return out, caches[0], caches[1]


def _cached_attention(*arguments: Any) -> Tensor:
    """Composite, so that a program captured by `torch.export` can still go to ONNX."""
    if not torch.onnx.is_in_onnx_export():
        return cached_attention_kernel(*arguments)
    out, *presents = cached_attention_functional(*arguments)
    for cache, present in zip(arguments[3:5], presents, strict=True):
        cache.copy_(present)
    return out


library.define(
    f"cached_attention({_IN_PLACE_ARGUMENTS}) -> Tensor", tags=(torch.Tag.pt2_compliant_tag,)
)
library.impl("cached_attention", _cached_attention, "CompositeImplicitAutograd")
cached_attention = getattr(torch.ops, NAMESPACE).cached_attention.default


def traced_cached_attention(*arguments: Any) -> Tensor:
    """For the TorchScript exporter, which cannot write to a graph input.

    From here on, the trace takes each cache tensor to mean its updated value.
    """
    out, *presents = cached_attention_functional(*arguments)
    for cache, present in zip(arguments[3:5], presents, strict=True):
        torch._C._set_value_trace(cache, torch._C._get_value_trace(present))  # type: ignore[attr-defined]
    return out


class InferenceOnly(torch.autograd.Function):
    """Makes a backward pass through `cached_attention` an error rather than a missing gradient."""

    @staticmethod
    def forward(ctx: Any, out: Tensor, *inputs: Tensor | None) -> Tensor:
        ctx.mark_dirty(out)
        return out

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> None:
        raise RuntimeError(
            "cached_attention is for inference only; train with te_softmax.attention"
        )
