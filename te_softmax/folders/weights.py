"""A model's weights during an export: shared with the original, and never held twice."""

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from onnx_ops.artifact.manifest import DTYPE_NAMES
from te_softmax._runtime.private import tree_leaves, tree_map_only

Model = TypeVar("Model", bound=torch.nn.Module)
_HALVES = (torch.float16, torch.bfloat16)


def dtype(given: torch.dtype | str | None) -> torch.dtype:
    name = "float32" if given is None else str(given).removeprefix("torch.")
    if name not in DTYPE_NAMES:
        raise ValueError(f"dtype is {given!r}; expected float32, float16 or bfloat16")
    return getattr(torch, DTYPE_NAMES[name])


def sharing_copy(model: Model) -> Model:
    """A copy on the CPU. Its weights may be replaced, but not written to."""
    shared: dict[int, Tensor] = {
        id(weight): torch.nn.Parameter(weight.detach().cpu(), requires_grad=False)
        for weight in model.parameters()
    }
    for layer in model.modules():  # deepcopy refuses an activation that a layer has kept
        kept = (t for t in tree_leaves(vars(layer)) if isinstance(t, Tensor) and not t.is_leaf)
        shared |= {id(tensor): tensor.detach().cpu() for tensor in kept}
    return copy.deepcopy(model, shared).cpu()


def cast(model: Model, dtype: torch.dtype) -> Model:
    """Buffers keep their type, as in `from_pretrained`: rotary frequencies need float32."""
    for weight in model.parameters():
        if weight.is_floating_point():
            weight.data = weight.data.to(dtype)
    return model


def _wide(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.float() if value.dtype in _HALVES else value
    return torch.float32 if value in _HALVES else value


class InFloat32(TorchFunctionMode):
    """Runs a half-precision model in float32, widening one weight at a time."""

    def __torch_function__(
        self,
        function: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        if name == "embedding":  # which needs only a few rows of its table
            return _wide(function(*args, **kwargs))
        if name != "__get__":
            args, kwargs = tree_map_only((Tensor, torch.dtype), _wide, (args, kwargs))
        return function(*args, **kwargs)
