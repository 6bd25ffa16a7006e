"""Python arguments in the form that the registered operators take. The core checks the tensors."""

import math
import numbers
import operator
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from onnx_ops.ops.masks import FARTHEST, UNBOUNDED
from te_softmax._runtime.registry import Call

Window = tuple[int | None, int | None]


class Band(NamedTuple):
    """Causality and the window together. A side of -1 is unbounded."""

    left: int = UNBOUNDED
    right: int = UNBOUNDED
    top_left: bool = False


FULL, CAUSAL = Band(), Band(right=0)


def named(defaults: Call, band: Band, **given: Any) -> Call:
    call = {**defaults, **given}
    call["window_left"], call["window_right"], call["top_left"] = band
    return call


def band_of(call: Call) -> Band:
    return Band(call["window_left"], call["window_right"], call["top_left"])


def whole(name: str, value: Any) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise TypeError(f"{name} is {value!r}; expected a whole number") from None


def _side(reach: int | None) -> int:
    if reach is None:
        return UNBOUNDED
    if isinstance(reach, float) or (reach := whole("a side of window", reach)) < 0:
        raise ValueError(
            f"a side of window is {reach}; expected a whole number from 0, or None for unbounded"
        )
    return min(reach, FARTHEST)


def band(causal: bool = False, window: Window | None = None, align: str = "bottom_right") -> Band:
    if window is None and align == "bottom_right":
        return CAUSAL if causal else FULL
    if align not in ("bottom_right", "top_left"):
        raise ValueError(f"align is {align!r}; expected 'bottom_right' or 'top_left'")
    if window is None:
        window = (None, None)
    elif not isinstance(window, (tuple, list)) or len(window) != 2:
        raise ValueError(f"window is {window!r}; expected (left, right), with None for unbounded")
    left, right = _side(window[0]), _side(window[1])
    return Band(left, 0 if causal else right, align == "top_left")


def number(name: str, value: float | Tensor) -> float:
    """While tracing, a number computed from a size is a tensor."""
    if type(value) is float:
        return value
    if isinstance(value, Tensor):
        if value.requires_grad or value.numel() != 1:
            raise TypeError(
                f"{name} must be one fixed number; multiply a learned or per-head one into the "
                "input"
            )
    elif not isinstance(value, (float, numbers.Real, torch.SymFloat, torch.SymInt)):
        raise TypeError(f"{name} is {value!r}; expected a number")
    return float(value)


def softcap(value: float | None) -> float:
    if value is None:
        return 0.0
    value = number("softcap", value)
    if not 2**-126 <= value < math.inf:  # in float32, a smaller one would be no cap
        raise ValueError(f"softcap is {value}; expected a positive number, or None for no cap")
    return value


def dropout(p: float) -> float:
    p = number("dropout_p", p)
    if not 0 <= p <= 1:
        raise ValueError(f"dropout_p is {p}; expected a probability from 0 to 1")
    if p > 0 and torch.onnx.is_in_onnx_export():
        raise dropout_cannot_be_exported()
    return p


def dropout_cannot_be_exported() -> ValueError:
    return ValueError(
        "dropout cannot be exported; call model.eval() first, and pass dropout_p=0 in eval mode"
    )


def slopes_cannot_learn() -> ValueError:
    return ValueError(
        "alibi_slopes requires grad, but has no gradient; detach it, or pass learned slopes as bias"
    )


def tensors(call: Call, required: tuple[str, ...], optional: tuple[str, ...] = ()) -> None:
    for name in required:
        if not isinstance(call[name], Tensor):
            raise _not_a_tensor(name, call[name])
    for name in optional:
        if call[name] is not None and not isinstance(call[name], Tensor):
            raise _not_a_tensor(name, call[name])


def _not_a_tensor(name: str, value: Any) -> TypeError:
    return TypeError(f"{name} is a {type(value).__name__}; expected a torch.Tensor")


def lengths(seqlens: Tensor | Sequence[int]) -> Tensor:
    if isinstance(seqlens, Tensor):
        return seqlens
    if not isinstance(seqlens, Iterable):
        raise TypeError(f"seqlens is {seqlens!r}; expected a tensor or a list of lengths")
    checked = [whole("a length in seqlens", length) for length in seqlens]
    return torch.tensor(checked, dtype=torch.int64, device="cpu")


def autocast(call: Call, names: Sequence[str], dtype: torch.dtype | None = None) -> None:
    """Under autocast, puts these operands in `dtype`, or else in autocast's own type.

    As in torch, float64 stays.
    """
    first = call[names[0]]
    device = "cuda" if first.is_cuda else "cpu" if first.is_cpu else first.device.type
    if device != "meta" and torch.is_autocast_enabled(device):
        for name in names:
            if call[name].is_floating_point() and call[name].dtype != torch.float64:
                call[name] = call[name].to(dtype or torch.get_autocast_dtype(device))


def on_meta(call: Call) -> Call:
    """Stand-ins without data, on which an operator only checks its arguments."""
    return {
        name: torch.empty_like(value, device="meta") if isinstance(value, Tensor) else value
        for name, value in call.items()
    }
