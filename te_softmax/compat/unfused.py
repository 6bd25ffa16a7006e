"""What the Transformer Engine and Megatron modules share outside the kernel. True means hidden."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from te_softmax._ops import softmax
from te_softmax._ops.arguments import Band, named
from te_softmax._runtime.registry import Call

MaskFunc = Callable[[Tensor, Tensor], Tensor]


def check_four_axes(scores: Tensor) -> None:
    if scores.dim() != 4:
        raise ValueError(
            f"the input has shape {list(scores.shape)}; expected [batch, heads, queries, keys]"
        )


def through_mask_func(mask_func: MaskFunc, scores: Tensor, mask: Tensor, scale: float) -> Tensor:
    """The product is a new float32 tensor, so `mask_func` may work in place."""
    return mask_func(scores.float() * scale, mask)


def masked_call(scores: Any, mask: Any, scale: float, band: Band) -> Call:
    return named(softmax.DEFAULTS, band, scores=scores, mask=mask, scale=scale, mask_hides=True)
