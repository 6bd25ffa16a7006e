"""Reads from an attention call what a cache needs to know, or refuses the call."""

import os
import traceback
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from onnx_ops.artifact.manifest import Cache
from te_softmax._runtime.private import tree_leaves
from te_softmax._runtime.registry import Call

_HIDES = -1e4  # a bias from here down leaves a key no weight
_TO_PYTHON = {
    *("__bool__", "__int__", "__index__", "__float__", "__contains__"),
    *("item", "tolist", "numpy", "equal", "allclose", "is_nonzero"),
}
_LIBRARIES = tuple(str(folder) + os.sep for folder in (*torch.__path__, Path(__file__).parents[1]))


class RefusalError(ValueError):
    """Why a folder would not mean what the model does. It reads on from "cannot export X:"."""


def cache_for(call: Call, rows: tuple[int, int], allowed: Tensor | None) -> Cache:
    """`rows` is the shape of the token ids. `allowed` stands for the call's mask and bias."""
    q, k, v = call["q"], call["k"], call["v"]
    if any(t.dim() != 4 or (t.shape[0], t.shape[2]) != rows for t in (q, k, v)):
        raise RefusalError(
            f"for {rows[0]} sequences of {rows[1]} tokens, its attention has queries "
            f"{list(q.shape)} and keys {list(k.shape)}, not [{rows[0]}, heads, {rows[1]}, size]. "
            "A cache needs self-attention, with the heads on an axis of their own"
        )
    if call["return_lse"]:
        raise RefusalError("it reads its attention's log-sum-exp, which a folder does not give")
    left = None if call["window_left"] < 0 else call["window_left"]
    if allowed is not None:
        left = _window_of(allowed, rows[1], left, call["window_right"])
    elif call["window_right"] != 0:
        raise RefusalError("its attention is not causal, so a cache would change its results")
    return Cache(k.shape[1], k.shape[3], v.shape[3], left)


def allowed_by(call: Call) -> Tensor | None:
    mask, bias = call["mask"], call["bias"]
    if bias is None:
        return None if mask is None else mask.bool()
    if not ((bias == 0) | (bias <= _HIDES)).all():
        raise RefusalError(
            "it adds a bias to its attention's scores, which a cache cannot keep. For ALiBi, pass "
            "alibi_slopes to te_softmax.attention"
        )
    return bias == 0 if mask is None else (bias == 0) & mask.bool()


def _window_of(allowed: Tensor, tokens: int, left: int | None, right: int) -> int | None:
    """How many earlier tokens each token sees, or None for all."""
    allowed = allowed.expand(*allowed.shape[:-2], tokens, tokens)
    allowed = allowed if right < 0 else allowed.tril(right)
    allowed = allowed if left is None else allowed.triu(-left)
    if allowed.triu(1).any():
        raise RefusalError("its attention is not causal, so a cache would change its results")
    left = int(allowed[..., -1, :].sum(-1).max()) - 1
    band = torch.ones(tokens, tokens, dtype=torch.bool).tril_().triu_(-left)
    if left < 0 or not torch.equal(allowed, band.expand_as(allowed)):
        raise RefusalError(
            "its attention has a mask that is neither causal nor a sliding window, and a cache "
            "can express only those"
        )
    return None if left == tokens - 1 else left


class FromTokens(TorchFunctionMode):
    """Follows which tensors depend on the values of the token ids, and where Python reads one."""

    def __init__(self, ids: Tensor) -> None:
        super().__init__()
        self._marked: Any = WeakIdKeyDictionary({ids: True})
        self.reads: list[traceback.FrameSummary] = []

    def depends(self, tensor: Tensor | None) -> bool:
        return tensor is not None and tensor in self._marked

    def __torch_function__(
        self,
        function: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        result, name = function(*args, **kwargs or {}), getattr(function, "__name__", "")
        read: Any = args[:1] if name == "to" or name.endswith("_as") else (args, kwargs)
        if name.endswith("_like") or name.startswith("new_"):
            read = args[1:]
        if any(self.depends(t) for t in tree_leaves(read) if isinstance(t, Tensor)):
            if name in _TO_PYTHON:
                frames = reversed(traceback.extract_stack())
                self.reads.append(next(f for f in frames if not f.filename.startswith(_LIBRARIES)))
            for tensor in tree_leaves(args[0] if name == "__setitem__" else result):
                if isinstance(tensor, Tensor):
                    self._marked[tensor] = True
        return result
