"""Drop-ins for Transformer Engine's fused softmax. Here a mask's true means hidden.

docs/migrating.md lists the deliberate differences.
"""

import math
import os
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from te_softmax._ops import arguments, plain, softmax
from te_softmax._ops.arguments import FULL, Band
from te_softmax._runtime import private
from te_softmax.compat import engine_releases, unfused
from te_softmax.compat.engine_functions import *  # noqa: F403 (released under this module's name)
from te_softmax.functional import fused_softmax

_SLICE_LIMIT = "NVTE_ONNX_KVCACHE_MAX_SEQ_LEN"


def attention_mask_func(attention_scores: Tensor, attention_mask: Tensor) -> Tensor:
    """The scores with -inf where the mask is true."""
    return attention_scores.masked_fill(attention_mask.bool(), -math.inf)


_triangles: weakref.WeakValueDictionary[tuple[int, torch.device], Tensor] = (
    weakref.WeakValueDictionary()
)


def _integer_variable(name: str, default: int) -> int:
    text = os.environ.get(name, "").strip()
    try:
        return int(text) if text else default
    except ValueError:
        raise ValueError(f"{name} is {text!r}; expected a whole number") from None


class FusedScaleMaskSoftmax(torch.nn.Module):
    """Scale, mask and softmax over `[batch, heads, queries, keys]`.

    Args:
        mask_func: `(scores, mask) -> scores`, used for an "arbitrary" or floating-point mask.
        softmax_in_fp32: accepted for compatibility. The softmax is always computed in float32.
        version: the release of Transformer Engine whose mask types are meant, such as "2.0".
    """

    onnx_causal_mask: Tensor
    _mask_types = engine_releases.mask_types((1, 8))  # for a module that was pickled without

    def __init__(
        self, mask_func: unfused.MaskFunc, softmax_in_fp32: bool = True, *, version: str = "1.8"
    ) -> None:
        super().__init__()
        release = engine_releases.release(version)
        self._mask_types = engine_releases.mask_types(release)
        self.mask_func = mask_func
        self.softmax_in_fp32 = softmax_in_fp32
        self.attn_mask_type = "no_mask"
        self.scaled_masked_softmax_fusion = bool(_integer_variable("NVTE_MASKED_SOFTMAX_FUSION", 1))
        self.kvcache_max_seq = _integer_variable(_SLICE_LIMIT, -1) if release < (2, 0) else -1
        self._share_triangle()

    def forward(
        self, inp: Tensor, mask: Tensor | None, attn_mask_type: str, scale: float | None = None
    ) -> Tensor:
        unfused.check_four_axes(inp)
        if attn_mask_type not in self._mask_types:
            raise ValueError(
                f"attn_mask_type is {attn_mask_type!r}; expected one of "
                f"{', '.join(self._mask_types)}"
            )
        if attn_mask_type != self.attn_mask_type:  # setting a module's attribute is slow
            self.attn_mask_type = attn_mask_type
        if self.scaled_masked_softmax_fusion:
            return self.forward_fused_softmax(inp, mask, scale)
        return self.forward_torch_softmax(inp, mask, scale)

    def is_kernel_available(self, mask: Tensor | None, b: int, np: int, sq: int, sk: int) -> bool:
        """Whether one kernel does all the work. No shape is ruled out."""
        return self.scaled_masked_softmax_fusion and not self._needs_mask_func(mask)

    def forward_fused_softmax(
        self, inp: Tensor, mask: Tensor | None, scale: float | None = None
    ) -> Tensor:
        """Our kernel, with the mask type of the last call."""
        scores, mask, scale, band = self._operands(inp, mask, scale)
        out = fused_softmax(unfused.masked_call(scores, mask, scale, band))
        return out if scores is inp else out.to(inp.dtype)

    def forward_torch_softmax(
        self, inp: Tensor, mask: Tensor | None, scale: float | None = None
    ) -> Tensor:
        """Plain PyTorch with the same meaning, with the mask type of the last call."""
        return plain.softmax(unfused.masked_call(*self._operands(inp, mask, scale))).to(inp.dtype)

    @staticmethod
    def get_batch_per_block(key_seq_len: int) -> int:
        """The rows per block of the original's kernel. Ours takes any number of rows."""
        padded = 1 << max(key_seq_len - 1, 0).bit_length()
        return 128 // min(padded, 32) * (2 if padded <= 128 else 1)

    def _needs_mask_func(self, mask: Tensor | None) -> bool:
        meaning = self._mask_types[self.attn_mask_type]
        if mask is None or not meaning.uses_mask or meaning.mask_is_boolean:
            return False
        return self.attn_mask_type == "arbitrary" or mask.is_floating_point()

    def _operands(
        self, inp: Tensor, mask: Tensor | None, scale: float | None
    ) -> tuple[Tensor, Tensor | None, float, Band]:
        meaning = self._mask_types[self.attn_mask_type]
        scale = 1.0 if scale is None else arguments.number("scale", scale)
        if mask is not None and self._needs_mask_func(mask):
            inp = unfused.through_mask_func(self.mask_func, inp, mask, scale)
            mask, scale = None, 1.0
        mask = mask if meaning.uses_mask else None
        if mask is not None and meaning.mask_is_boolean:
            mask = mask.bool()
        if (future := self._exported_future(inp, meaning)) is not None:
            return inp, future if mask is None else future | mask.bool(), scale, FULL
        sees_all = meaning.lone_query_sees_all and inp.shape[2] == 1
        return inp, mask, scale, FULL if sees_all else meaning.band

    def _exported_future(self, inp: Tensor, meaning: engine_releases.Meaning) -> Tensor | None:
        """The keys that causality hides, where an exported graph needs them as a mask."""
        if self.kvcache_max_seq > 0 and meaning.band != FULL and torch.onnx.is_in_onnx_export():
            if meaning.band.top_left:
                raise ValueError(
                    f"{_SLICE_LIMIT} exports a mask that ends at the last key, but in this version "
                    f"{self.attn_mask_type!r} starts at the first; unset the variable, or use "
                    f"'{self.attn_mask_type}_bottom_right'"
                )
            return softmax.triangle_slice.overload(self.onnx_causal_mask, inp.detach())
        if meaning.lone_query_sees_all and (private.is_tracing() or torch.compiler.is_exporting()):
            # A branch on the number of queries would keep the example's side.
            queries, keys = (torch.arange(size, device=inp.device) for size in inp.shape[2:])
            return (keys > queries[:, None]) & (queries.sum() > 0)
        return None

    def _share_triangle(self) -> None:
        """One tensor for all layers, so that an export holds one constant."""
        if (size := self.kvcache_max_seq) <= 0:
            return
        own = getattr(self, "onnx_causal_mask", None)
        device = torch.get_default_device() if own is None else own.device
        if (triangle := _triangles.get((size, device))) is None:
            with torch.inference_mode(False):
                triangle = torch.ones(size, size, dtype=torch.bool, device=device).triu(1)
            _triangles[size, device] = triangle
        self.register_buffer("onnx_causal_mask", triangle, persistent=False)

    # Moving or copying a module would otherwise give it a triangle of its own.
    def _apply(
        self, fn: Callable[[Tensor], Tensor], recurse: bool = True
    ) -> "FusedScaleMaskSoftmax":
        super()._apply(fn, recurse)
        self._share_triangle()
        return self

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._share_triangle()
