"""`replace_sdpa`, which puts an unchanged PyTorch model on our kernels."""

import contextlib
import inspect
import threading
import types
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from te_softmax import functional
from te_softmax.sdpa.function import scaled_dot_product_attention

TORCH_SDPA, TORCH_MULTI_HEAD = F.scaled_dot_product_attention, F.multi_head_attention_forward
MULTI_HEAD_SIGNATURE = inspect.signature(TORCH_MULTI_HEAD)


def multi_head_with(**functions: Callable[..., Any]) -> Callable[..., Any]:
    """PyTorch's `multi_head_attention_forward`, calling these in place of its own."""
    names = vars(F) | {"has_torch_function": lambda _: False} | functions
    return types.FunctionType(TORCH_MULTI_HEAD.__code__, names, None, TORCH_MULTI_HEAD.__defaults__)


def _stored_weights(scores: Tensor, dim: int) -> Tensor:
    if not torch.compiler.is_compiling():  # a warning would break the graph
        warnings.warn(
            "nn.MultiheadAttention is asked for its weights, so they are stored and only the "
            "softmax is te_softmax's; pass need_weights=False",
            stacklevel=3,
        )
    return functional.softmax(scores)


def _check_padding(mask: Tensor, keys: int, batch: int) -> None:
    """torch.compile cannot read PyTorch's own check."""
    if mask.shape != (batch, keys):
        raise ValueError(f"key_padding_mask has shape {list(mask.shape)}; expected {[batch, keys]}")


MULTI_HEAD = multi_head_with(
    scaled_dot_product_attention=scaled_dot_product_attention,
    softmax=_stored_weights,
    _check_key_padding_mask=_check_padding,
    has_torch_function=torch.overrides.has_torch_function,  # so that an export sees the call
)
MULTI_HEAD.__globals__["multi_head_attention_forward"] = MULTI_HEAD


class _Replacement:
    """One for the process, since a backward pass recomputes checkpoints in threads of its own."""

    def __init__(self) -> None:
        self._lock, self._users, self._undo = threading.Lock(), 0, contextlib.ExitStack()
        self._kernels: torch.library.Library | None = None

    def enter(self) -> None:
        with self._lock:
            if self._users == 0:
                self._install()
            self._users += 1

    def leave(self) -> None:
        with self._lock:
            self._users -= 1
            if self._users == 0:
                self._undo.close()
                self._kernels = None  # which takes them out of the dispatcher

    def _install(self) -> None:
        # The names are what torch.compile guards. The kernels serve `from ... import`.
        for name, ours in (
            ("scaled_dot_product_attention", scaled_dot_product_attention),
            ("multi_head_attention_forward", MULTI_HEAD),
        ):
            self._undo.callback(setattr, F, name, getattr(F, name))
            setattr(F, name, ours)
        self._kernels = torch.library.Library("aten", "IMPL")
        for key in ("CPU", "CUDA", "AutogradCPU", "AutogradCUDA"):
            self._kernels.impl("scaled_dot_product_attention", scaled_dot_product_attention, key)
        fast_path = torch.backends.mha  # which goes round SDPA
        self._undo.callback(fast_path.set_fastpath_enabled, fast_path.get_fastpath_enabled())
        fast_path.set_fastpath_enabled(False)


_REPLACEMENT = _Replacement()


@contextlib.contextmanager
def replace_sdpa() -> Iterator[None]:
    """Runs PyTorch's SDPA, `nn.MultiheadAttention` and `nn.Transformer*` on our kernels.

    It holds for every thread until the block ends. With activation checkpointing, call `backward`
    inside the block too.
    """
    _REPLACEMENT.enter()
    try:
        yield
    finally:
        _REPLACEMENT.leave()
