"""The base of the drop-in autograd functions."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from te_softmax import functional
from te_softmax._ops import sharding, softmax
from te_softmax._runtime import private
from te_softmax._runtime.eager import is_recording, is_transformed, is_unobserved
from te_softmax._runtime.registry import Call, draw_seed


def has_own_autograd(tensor: Tensor) -> bool:
    """Where `functional` does more than call an operator: plain PyTorch, DTensor, torch.func."""
    return not functional.has_kernels(tensor) or sharding.is_sharded(tensor) or is_transformed()


def _learns(arguments: Sequence[Any]) -> bool:
    return any([getattr(a, "requires_grad", False) for a in arguments]) and is_recording()


class _Unrecorded:
    """The context of a call whose own `backward` will not run."""


class SoftmaxFunction(torch.autograd.Function):
    @classmethod
    def apply(cls, *arguments: Any) -> Tensor:
        unobserved = is_unobserved()
        if (unobserved and not _learns(arguments[:2])) or (
            isinstance(arguments[0], Tensor) and has_own_autograd(arguments[0])
        ):
            return cls.forward(_Unrecorded(), *arguments)
        return private.bare_apply(cls)(*arguments) if unobserved else super().apply(*arguments)

    @staticmethod
    def run(ctx: Any, operands: Call, dropout_p: float = 0.0, bias_learns: bool = False) -> Tensor:
        """Runs the softmax operator and saves what `softmax.gradients` needs."""
        call = operands if isinstance(operands, dict) else softmax.softmax.named(operands)
        call["dropout_p"] = dropout_p
        if isinstance(ctx, _Unrecorded):
            return functional.fused_softmax(call)
        if dropout_p > 0:
            call["seed"] = draw_seed(call["scores"].device)
            out, probabilities = softmax.call_softmax_dropout(call)
        else:
            out = probabilities = softmax.call_softmax(call)
        softmax.save_for_backward(ctx, call, probabilities, bias_learns)
        return out
