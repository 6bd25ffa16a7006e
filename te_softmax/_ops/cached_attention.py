"""Attention with a cache as torch operators."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from te_softmax._ops.arguments import Band
from te_softmax._ops.attention import empty_like_rows
from te_softmax._runtime import abi
from te_softmax._runtime.registry import NAMESPACE, define, library

_CACHED_ARGUMENTS = (
    "Tensor q, Tensor k, Tensor v, Tensor{} k_cache, Tensor{} v_cache, Tensor lengths, "
    "Tensor? mask, Tensor? bias, float? scale, int left, float softcap"
)
_IN_PLACE_ARGUMENTS = _CACHED_ARGUMENTS.format("(a!)", "(b!)")


def _attend(
    run: bool, inputs: Sequence[Any], left: int, scale: float | None, softcap: float
) -> Tensor:
    names = ("q", "k", "v", "k_cache", "v_cache", "lengths", "mask", "bias")
    tensors = dict(zip(names, inputs, strict=True))
    out = tensors["out"] = empty_like_rows(tensors["q"], tensors["v"])
    abi.attention(tensors, Band(left, 0), scale, softcap, 0.0, run)
    return out


@define(f"cached_attention_kernel({_IN_PLACE_ARGUMENTS}) -> Tensor")
def cached_attention_kernel(run: bool, *arguments: Any) -> Tensor:
    *inputs, scale, left, softcap = arguments
    out = _attend(run, inputs, left, scale, softcap)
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
    out = _attend(run, (q, k, v, *caches, lengths, mask, bias), left, scale, softcap)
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
