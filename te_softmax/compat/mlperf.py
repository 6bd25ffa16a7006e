"""Drop-ins for MLPerf BERT's softmax over unpadded batches, on `packed_softmax`'s layout.

One launch covers all sequences, so `stream` and `sync` have nothing to do. Nor has `dim`: the
softmax always runs over the keys. docs/migrating.md lists the deliberate differences.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from te_softmax._ops import arguments, softmax
from te_softmax._runtime import private
from te_softmax.compat.function import SoftmaxFunction

Timers = Mapping[str, torch.cuda.Event] | None
Lengths = Tensor | Sequence[int]


def _record(timers: Timers, name: str) -> None:
    if timers:
        timers[name].record()


def _holds(condition: Any) -> bool:
    """A comparison of sizes, without tying an export to its example."""
    if torch.onnx.is_in_onnx_export() and isinstance(condition, torch.SymBool):
        return private.statically_known_true(condition)
    return bool(condition)


def _forward(
    ctx: Any,
    input: Tensor,
    mask: Tensor | None,
    batch: int,
    seqlen: Lengths,
    heads: int,
    timers: Timers,
    dropout_p: float,
) -> Tensor:
    lengths = arguments.lengths(seqlen)
    # Cutting only when there are lengths to spare lets an exported graph's batch vary.
    if _holds(batch > lengths.shape[0]):
        raise ValueError(f"batch is {batch}, but seqlen holds {len(lengths)} lengths")
    if _holds(batch < lengths.shape[0]):
        lengths = lengths[:batch]
    ctx.timers, ctx.mask_shape = timers, None if mask is None else mask.shape
    call = {**softmax.DEFAULTS, "scores": input, "bias": None if mask is None else mask.flatten()}
    call["seqlens"], call["heads"] = lengths, arguments.whole("heads", heads)
    mask_learns = mask is not None and mask.requires_grad
    _record(timers, "start_fprop")
    out = SoftmaxFunction.run(ctx, call, arguments.dropout(dropout_p), mask_learns)
    _record(timers, "stop_fprop")
    return out


class _Packed(SoftmaxFunction):
    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        _record(ctx.timers, "start_dgrad")
        gradients = softmax.gradients(ctx, grad)
        _record(ctx.timers, "stop_dgrad")
        grad_mask = None if gradients["bias"] is None else gradients["bias"].reshape(ctx.mask_shape)
        return gradients["scores"], grad_mask, *[None] * (len(ctx.needs_input_grad) - 2)


class FastSoftmaxFunction(_Packed):
    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        dim: int | None,
        batch: int,
        seqlen: Lengths,
        heads: int,
        stream: bool,
        sync: bool,
        timers: Timers,
    ) -> Tensor:
        return _forward(ctx, input, None, batch, seqlen, heads, timers, 0.0)


class FastMaskSoftmaxFunction(_Packed):
    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        mask: Tensor,
        dim: int | None,
        batch: int,
        seqlen: Lengths,
        heads: int,
        stream: bool,
        sync: bool,
        timers: Timers,
    ) -> Tensor:
        return _forward(ctx, input, mask, batch, seqlen, heads, timers, 0.0)


class FastMaskSoftmaxDropoutFunction(_Packed):
    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        mask: Tensor,
        dim: int | None,
        batch: int,
        seqlen: Lengths,
        heads: int,
        dropout_prob: float | None,
        stream: bool,
        sync: bool,
        timers: Timers,
        is_training: bool,
    ) -> Tensor:
        dropout_p = (dropout_prob or 0.0) if is_training else 0.0
        return _forward(ctx, input, mask, batch, seqlen, heads, timers, dropout_p)


class _Timed(torch.nn.Module):
    def __init__(
        self, dim: int | None = None, stream: bool = True, sync: bool = True, timer: bool = False
    ) -> None:
        super().__init__()
        if timer and not torch.cuda.is_available():
            raise RuntimeError(
                "timer=True records CUDA events, but CUDA is not available; pass timer=False"
            )
        self.dim, self.stream, self.sync = dim, stream, sync
        names = ("start_fprop", "stop_fprop", "start_dgrad", "stop_dgrad")
        self.timers = (
            {name: torch.cuda.Event(enable_timing=True) for name in names} if timer else None
        )


class FastSoftmax(_Timed):
    def forward(self, input: Tensor, batch: int, seqlen: Lengths, heads: int) -> Tensor:
        return FastSoftmaxFunction.apply(
            input, self.dim, batch, seqlen, heads, self.stream, self.sync, self.timers
        )


class FastMaskSoftmax(_Timed):
    def forward(
        self, input: Tensor, mask: Tensor, batch: int, seqlen: Lengths, heads: int
    ) -> Tensor:
        """`mask` is added to the scores: one value per key."""
        return FastMaskSoftmaxFunction.apply(
            input, mask, self.dim, batch, seqlen, heads, self.stream, self.sync, self.timers
        )


class FastMaskSoftmaxDropout(_Timed):
    def __init__(
        self,
        dim: int | None = None,
        dropout_prob: float | None = None,
        stream: bool = True,
        sync: bool = True,
        timer: bool = False,
    ) -> None:
        super().__init__(dim, stream, sync, timer)
        self.dropout_prob = dropout_prob

    def forward(
        self,
        input: Tensor,
        mask: Tensor,
        batch: int,
        seqlen: Lengths,
        heads: int,
        is_training: bool,
    ) -> Tensor:
        """`mask` is added to the scores: one value per key."""
        settings = self.dropout_prob, self.stream, self.sync, self.timers
        return FastMaskSoftmaxDropoutFunction.apply(
            input, mask, self.dim, batch, seqlen, heads, *settings, is_training
        )
