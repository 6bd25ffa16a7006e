"""Turns the calls of PyTorch's own attention into ours, in the thread that is exporting."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from te_softmax.sdpa import replacement
from te_softmax.sdpa.function import scaled_dot_product_attention

_TYPES = (torch.float32, torch.float16, torch.bfloat16)
_PLAIN_MULTI_HEAD = replacement.multi_head_with()


def _warn(cause: str) -> None:
    warnings.warn(f"an attention call is not fused, since it has {cause}", stacklevel=4)


def _obstacle(query: Tensor, dropout_p: float) -> str | None:
    """What keeps a call from being fused."""
    if dropout_p:
        return "dropout"
    return None if query.dtype in _TYPES else f"the type {query.dtype}"


class OurAttention(TorchFunctionMode):
    """Any such mode also turns off the fast paths of `nn.Transformer*`, which do not export.

    A call that torch exports and we do not stays torch's, and `unfused` is told why.
    """

    def __init__(self, unfused: Callable[[str], None] = _warn) -> None:
        super().__init__()
        self._unfused = unfused
        self._fused_heads = replacement.multi_head_with(scaled_dot_product_attention=self._attend)

    def __torch_function__(
        self,
        function: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        if function is replacement.TORCH_SDPA:
            function = self._attend
        elif function is replacement.TORCH_MULTI_HEAD or function is replacement.MULTI_HEAD:
            function = self._multi_head
        return function(*args, **kwargs or {})

    def _attend(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        **options: Any,
    ) -> Tensor:
        attend: Callable[..., Tensor] = scaled_dot_product_attention
        if cause := _obstacle(query, dropout_p):
            self._unfused(cause)
            attend = replacement.TORCH_SDPA
        return attend(query, key, value, attn_mask, dropout_p, is_causal, **options)

    def _multi_head(self, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor | None]:
        """The weights are computed apart, so that the exporter drops them if nothing reads them."""
        call = replacement.MULTI_HEAD_SIGNATURE.bind(*args, **kwargs).arguments
        if not call.get("need_weights", True):
            return self._fused_heads(**call)
        out, _ = self._fused_heads(**call | {"need_weights": False, "is_causal": False})
        return out, _PLAIN_MULTI_HEAD(**call)[1]


def with_our_attention(program: torch.export.ExportedProgram) -> torch.export.ExportedProgram:
    theirs = torch.ops.aten.scaled_dot_product_attention.default
    if not any(node.target is theirs for node in program.graph.nodes):
        return program

    def decompose(query: Tensor, *args: Any, **kwargs: Any) -> Any:
        if cause := _obstacle(query, args[3] if len(args) > 3 else 0.0):
            _warn(cause)
            return NotImplemented
        return scaled_dot_product_attention(query, *args, **kwargs)

    return program.run_decompositions({theirs: decompose})
