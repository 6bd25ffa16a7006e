"""Attention with a cache as torch operators."""

from typing import Any

import torch
from torch import Tensor

from onnx_ops.ops.table import CACHED_ATTENTION
from te_softmax._ops.attention import empty_like_rows, fields
from te_softmax._runtime import abi, private, structs
from te_softmax._runtime.eager import plain_learners
from te_softmax._runtime.registry import NAMESPACE, Call, added_since, defaults_of, define, library

# Saved programs use these schemas as they are. A new argument comes from the table.
_RELEASED = (
    "Tensor q, Tensor k, Tensor v, Tensor{} k_cache, Tensor{} v_cache, Tensor lengths, "
    "Tensor? mask, Tensor? bias, float? scale, int left, float softcap"
)
_ARGUMENTS = _RELEASED + added_since(_RELEASED, CACHED_ATTENTION)
_IN_PLACE = f"({_ARGUMENTS.format('(a!)', '(b!)')}) -> Tensor"
DEFAULTS = structs.ATTENTION.blank | defaults_of(CACHED_ATTENTION, scale=None, window_right=0)
CACHES = ("k_cache", "v_cache")


@define(f"cached_attention_kernel{_IN_PLACE}", DEFAULTS)
def kernel(call: Call, run: bool) -> Tensor:
    out = empty_like_rows(call["q"], call["v"])
    abi.launch("ts_attention", structs.ATTENTION, fields(call, out=out), run)
    if run:
        torch.autograd.graph.increment_version([call[name] for name in CACHES])
    return out


@define(
    f"cached_attention_functional({_ARGUMENTS.format('', '')}) -> (Tensor, Tensor, Tensor)",
    DEFAULTS,
)
def functional(call: Call, run: bool) -> tuple[Tensor, ...]:
    """What the exporters see, since ONNX has no writes in place: the output and both new caches."""
    copies = {name: call[name].clone(memory_format=torch.contiguous_format) for name in CACHES}
    return kernel.body(call | copies, run), *copies.values()


def exported(call: Call) -> Tensor:
    out, *presents = functional(call)
    for name, present in zip(CACHES, presents, strict=True):
        if private.is_tracing():
            # TorchScript cannot write to a graph input, so the tensor now stands for its new value.
            private.set_value_trace(call[name], private.get_value_trace(present))
        else:
            call[name].copy_(present)
    return out


def _composite(*arguments: Any) -> Tensor:
    """So that a program captured by `torch.export` can still go to ONNX."""
    if torch.onnx.is_in_onnx_export():
        return exported(kernel.named(arguments))
    return kernel.overload(*arguments)


library.define(f"cached_attention{_IN_PLACE}", tags=(torch.Tag.pt2_compliant_tag,))
library.impl("cached_attention", _composite, "CompositeImplicitAutograd")
_cached_attention = getattr(torch.ops, NAMESPACE).cached_attention.default


def call_cached_attention(call: Call) -> Tensor:
    if plain_learners(kernel, call) == 0:
        return kernel.body(call, True)
    return _cached_attention(*kernel.positional(call))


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
