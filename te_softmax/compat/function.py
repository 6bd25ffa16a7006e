"""The base of the drop-in autograd functions."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from te_softmax import functional
from te_softmax._ops import sharding, softmax
from te_softmax._ops.arguments import Band
from te_softmax._runtime.eager import bare_apply, is_recording, is_transformed, is_unobserved
from te_softmax._runtime.registry import draw_seed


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
        return bare_apply(cls)(*arguments) if unobserved else super().apply(*arguments)

    @staticmethod
    def run(
        ctx: Any, operands: Sequence[Any], dropout_p: float = 0.0, bias_learns: bool = False
    ) -> Tensor:
        """Runs the softmax operator and saves what `_softmax_ops.gradients` needs."""
        scores, mask, bias, seqlens, scale, left, right, top_left, heads, mask_hides = operands
        if isinstance(ctx, _Unrecorded):
            band = Band(left, right, top_left)
            return functional.fused_softmax(
                scores,
                mask,
                bias,
                seqlens,
                scale,
                band,
                heads,
                mask_hides=mask_hides,
                dropout_p=dropout_p,
            )
        if dropout_p > 0:
            operands = (*operands, draw_seed(scores.device), dropout_p)
            out, probabilities = softmax.call_softmax_dropout(*operands)
        else:
            out = probabilities = softmax.call_softmax(*operands)
        softmax.save_for_backward(ctx, operands, probabilities, bias_learns)
        return out
