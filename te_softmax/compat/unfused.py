"""What the Transformer Engine and Megatron modules share outside the kernel. True means hidden."""

from collections.abc import Callable

from torch import Tensor

from te_softmax._ops import plain
from te_softmax._ops.arguments import Band

MaskFunc = Callable[[Tensor, Tensor], Tensor]


def check_four_axes(scores: Tensor) -> None:
    if scores.dim() != 4:
        raise ValueError(
            f"the input has shape {list(scores.shape)}; expected [batch, heads, queries, keys]"
        )


def through_mask_func(mask_func: MaskFunc, scores: Tensor, mask: Tensor, scale: float) -> Tensor:
    """The product is a new float32 tensor, so `mask_func` may work in place."""
    return mask_func(scores.float() * scale, mask)


def hidden_scores(scores: Tensor, mask: Tensor | None, scale: float, band: Band) -> Tensor:
    return plain.hide(
        scores.float() * scale, None if mask is None else mask.logical_not(), None, band
    )


def softmax(scores: Tensor, mask: Tensor | None, scale: float, band: Band) -> Tensor:
    return plain.normalise(hidden_scores(scores, mask, scale, band))
