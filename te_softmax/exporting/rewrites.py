"""Functions that the TorchScript exporter lacks or gets wrong, in terms of others."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode


def _rms_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
) -> Tensor:
    """In the order of steps that `onnx_ops.passes.layers` fuses."""
    x = input if input.dtype == torch.float64 else input.float()
    axes = list(range(-len(normalized_shape), 0))
    eps = torch.finfo(x.dtype).eps if eps is None else eps
    normalised = (x * torch.rsqrt(x.pow(2).mean(axes, keepdim=True) + eps)).to(input.dtype)
    return normalised if weight is None else weight * normalised


def _repeat_interleave(input: Tensor, repeats: Any, dim: int | None = None, **rest: Any) -> Tensor:
    """For a negative axis, the exporter changes a constant that other nodes share."""
    return input.repeat_interleave(repeats, dim if dim is None else dim % input.dim(), **rest)


def _unflatten(input: Tensor, dim: int, sizes: Sequence[int]) -> Tensor:
    """The exporter takes the example's sizes for the result's, which fixes later reshapes."""
    dim %= input.dim()
    return input.reshape(*input.shape[:dim], *sizes, *input.shape[dim + 1 :])


_REWRITES: dict[str, Callable[..., Tensor]] = {
    "rms_norm": _rms_norm,
    "repeat_interleave": _repeat_interleave,
    "unflatten": _unflatten,
    "expm1": lambda input: torch.tanh(input / 2) * (input.exp() + 1),
}


class Rewritten(TorchFunctionMode):
    def __torch_function__(
        self,
        function: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        return _REWRITES.get(getattr(function, "__name__", ""), function)(*args, **kwargs or {})
