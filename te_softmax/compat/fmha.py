"""Drop-ins for apex's FMHA: self-attention over a packed batch, from one QKV tensor.

The kernels need no longest length and always write every row, so `max_s` and `zero_tensors` have
nothing to do. docs/migrating.md lists the deliberate differences.
"""

from typing import Any

import torch
from torch import Tensor

from te_softmax import functional
from te_softmax._ops import arguments as _arguments
from te_softmax._ops import attention
from te_softmax._runtime import private
from te_softmax._runtime.registry import Call, draw_seed
from te_softmax.compat.function import has_own_autograd


def _unstacked(qkv: Tensor, cu_seqlens: Tensor, dropout_p: float) -> Tensor:
    q, k, v = qkv.unbind(1)
    return functional.packed_attention(q, k, v, cu_seqlens, dropout_p=dropout_p)


class FMHAFun(torch.autograd.Function):
    """`[tokens, 3, heads, size]` to `[tokens, heads, size]`, with one packed gradient."""

    @classmethod
    def apply(cls, *arguments: Any) -> Tensor:
        qkv, cu_seqlens, p_dropout, _, is_training, _ = arguments
        _arguments.tensors({"qkv": qkv, "cu_seqlens": cu_seqlens}, ("qkv", "cu_seqlens"))
        if qkv.dim() != 4 or qkv.shape[1] != 3:
            raise ValueError(f"qkv has shape {list(qkv.shape)}; expected [tokens, 3, heads, size]")
        if has_own_autograd(qkv) or private.is_tracing():
            return _unstacked(qkv, cu_seqlens, p_dropout if is_training else 0.0)
        return super().apply(*arguments)

    @staticmethod
    def forward(
        ctx: Any,
        qkv: Tensor,
        cu_seqlens: Tensor,
        p_dropout: float,
        max_s: int,
        is_training: bool,
        zero_tensors: bool,
    ) -> Tensor:
        call: Call = {"qkv": qkv, "cu_seqlens": cu_seqlens}
        _arguments.autocast(call, ("qkv",))
        call["dropout_p"] = _arguments.dropout(p_dropout) if is_training else 0.0
        call["seed"] = draw_seed(qkv.device) if call["dropout_p"] > 0 else None
        out, log_sum_exp = attention.call_attention(attention.unstacked(call))
        attention.stacked_backward.save(ctx, {**call, "out": out, "log_sum_exp": log_sum_exp})
        return out

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        call = {**attention.stacked_backward.saved(ctx), "grad_out": grads[0]}
        return attention.call_stacked_backward(call), None, None, None, None, None


class FMHA(torch.nn.Module):
    def __init__(self, config: Any) -> None:
        super().__init__()
        self.p_dropout = config.attention_probs_dropout_prob
        self.hidden_size, self.h = config.hidden_size, config.num_attention_heads
        if self.h < 1 or self.hidden_size % self.h:
            raise ValueError(
                f"hidden_size is {self.hidden_size}; expected a multiple of num_attention_heads, "
                f"{self.h}"
            )
        self.d = self.hidden_size // self.h

    def forward(
        self,
        qkv: Tensor,
        cu_seqlens: Tensor,
        max_s: int,
        is_training: bool = True,
        zero_tensors: bool = False,
    ) -> Tensor:
        """`[tokens, 3 * hidden]` to `[tokens, hidden]`. Only `is_training` switches dropout off."""
        if qkv.dim() == 2 and qkv.shape[1] != 3 * self.hidden_size:
            raise ValueError(
                f"qkv has shape {list(qkv.shape)}; expected [tokens, {3 * self.hidden_size}]"
            )
        stacked = qkv.reshape(-1, 3, self.h, self.d)
        if torch.compiler.is_exporting():  # which would cut an autograd function's gradient
            return _unstacked(stacked, cu_seqlens, self.p_dropout * is_training).flatten(1)
        out = FMHAFun.apply(stacked, cu_seqlens, self.p_dropout, max_s, is_training, zero_tensors)
        return out.flatten(1)
