"""A drop-in for Megatron's fused softmax. Here a mask's true means hidden.

docs/migrating.md lists the deliberate differences.
"""

import enum

import torch
from torch import Tensor

from te_softmax._ops import arguments, plain
from te_softmax._ops.arguments import Band
from te_softmax.compat import transformer_engine, unfused
from te_softmax.compat.engine_functions import (
    ScaledMaskedSoftmax,
    ScaledSoftmax,
    ScaledUpperTriangMaskedSoftmax,
)
from te_softmax.functional import fused_softmax

__all__ = [
    "AttnMaskType",
    "FusedScaleMaskSoftmax",
    "ScaledMaskedSoftmax",
    "ScaledSoftmax",
    "ScaledUpperTriangMaskedSoftmax",
]


class AttnMaskType(enum.Enum):
    """Megatron's own enum, and these names as strings, work too."""

    padding = 1
    causal = 2
    no_mask = 3
    padding_causal = 4
    arbitrary = 5
    causal_bottom_right = 6


def _sinks(offset: Tensor | None, scores: Tensor) -> Tensor | None:
    if offset is None:
        return None
    arguments.tensors({"softmax_offset": offset}, ("softmax_offset",))
    sinks = offset.to(scores.device, torch.float32).flatten()
    if sinks.shape[0] not in (1, scores.shape[1]):
        raise ValueError(
            f"softmax_offset has shape {list(offset.shape)}; expected one value for each of the "
            f"{scores.shape[1]} heads"
        )
    return sinks.expand(scores.shape[1]) if sinks.shape[0] == 1 else sinks


class FusedScaleMaskSoftmax(torch.nn.Module):
    """Scale, mask and softmax over `[batch, heads, queries, keys]`.

    Args:
        attn_mask_type: `causal` hides later keys; with any other type only the mask hides.
        scaled_masked_softmax_fusion: False selects plain PyTorch and `mask_func`.
        mask_func: `(scores, mask) -> scores`, also used for a floating-point mask.
        softmax_in_fp32: the softmax is always computed in float32.
        window_size: `(left, right)`, in place of the causal rule. -1 is unbounded.
    """

    def __init__(
        self,
        input_in_fp16: bool,
        input_in_bf16: bool,
        attn_mask_type: enum.Enum | str,
        scaled_masked_softmax_fusion: bool,
        mask_func: unfused.MaskFunc,
        softmax_in_fp32: bool,
        scale: float | None,
        window_size: tuple[int, int] | None = None,
    ) -> None:
        super().__init__()
        if input_in_fp16 and input_in_bf16:
            raise ValueError("input_in_fp16 and input_in_bf16 are both set; set at most one")
        if getattr(attn_mask_type, "name", attn_mask_type) not in AttnMaskType.__members__:
            raise ValueError(
                f"attn_mask_type is {attn_mask_type!r}; expected one of "
                f"{', '.join(AttnMaskType.__members__)}"
            )
        self.input_in_fp16 = input_in_fp16
        self.input_in_bf16 = input_in_bf16
        self.input_in_float16 = input_in_fp16 or input_in_bf16
        self.attn_mask_type = attn_mask_type
        self.scaled_masked_softmax_fusion = scaled_masked_softmax_fusion
        self.mask_func = mask_func
        self.softmax_in_fp32 = softmax_in_fp32
        self.scale = scale
        self.window_size = window_size

    def forward(
        self, input: Tensor, mask: Tensor | None, softmax_offset: Tensor | None = None
    ) -> Tensor:
        """`softmax_offset` is one extra score per head, which takes weight but has no key."""
        unfused.check_four_axes(input)
        if self.is_kernel_available(mask, *input.shape):
            return self.forward_fused_softmax(input, mask, softmax_offset)
        return self.forward_torch_softmax(input, mask, softmax_offset)

    def is_kernel_available(self, mask: Tensor | None, b: int, np: int, sq: int, sk: int) -> bool:
        """Whether one kernel does all the work. No shape or type is ruled out."""
        return bool(self.scaled_masked_softmax_fusion) and (
            mask is None or not mask.is_floating_point()
        )

    def forward_fused_softmax(
        self, input: Tensor, mask: Tensor | None, softmax_offset: Tensor | None = None
    ) -> Tensor:
        call = unfused.masked_call(input, mask, self._scale(), self._band())
        call["sinks"] = _sinks(softmax_offset, input)
        out, dtype = fused_softmax(call), self._result_type(input)
        return out if out.dtype == dtype else out.to(dtype)

    def forward_torch_softmax(
        self, input: Tensor, mask: Tensor | None, softmax_offset: Tensor | None = None
    ) -> Tensor:
        scores, scale = input, self._scale()
        if mask is not None:
            scores, scale = unfused.through_mask_func(self.mask_func, input, mask, scale), 1.0
        call = unfused.masked_call(scores, None, scale, self._band())
        call["sinks"] = _sinks(softmax_offset, input)
        return plain.softmax(call).to(self._result_type(input))

    @staticmethod
    def get_batch_per_block(sq: int, sk: int, b: int, np: int) -> int:
        """The rows per block of the original's kernel. Ours takes any number of rows."""
        return transformer_engine.FusedScaleMaskSoftmax.get_batch_per_block(sk)

    def _scale(self) -> float:
        return 1.0 if self.scale is None else self.scale

    def _band(self) -> Band:
        if self.window_size is not None:
            left, right = (None if side == -1 else side for side in self.window_size)
            return arguments.band(window=(left, right))
        return arguments.band(
            causal=getattr(self.attn_mask_type, "name", self.attn_mask_type) == "causal"
        )

    def _result_type(self, input: Tensor) -> torch.dtype:
        if self.input_in_float16 and self.softmax_in_fp32 and input.dtype == torch.float32:
            return torch.float16 if self.input_in_fp16 else torch.bfloat16
        return input.dtype
