"""Runs an encoder's layers on the real tokens of a padded batch, all in one row."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from te_softmax import functional
from te_softmax._ops.interception import intercepted, options_of
from te_softmax._runtime.registry import Call


class Packing:
    """Where the tokens of a padded batch go.

    A head that reads position 0 gets it even if it is padding, as in transformers, where that
    position attends and is not attended to. Its key then forms a sequence with no queries.
    """

    def __init__(self, real: Tensor, keeps_first: bool) -> None:
        self.kept, self._packed = real, dict[int, tuple[Tensor, Tensor]]()
        if keeps_first:
            self.kept = torch.cat([torch.ones_like(real[:, :1]), real[:, 1:]], 1)
        # The graph's first NonZero, which `check_encoder` builds on.
        self.places = self.kept.reshape(-1).nonzero().reshape(-1)
        counts = self.kept.long().sum(1)
        ends = queries = keys = counts.cumsum(0)
        self.starts = starts = ends - counts
        if keeps_first:
            is_hidden = ~real[:, 0]
            used = torch.stack([is_hidden, torch.ones_like(is_hidden)], 1).reshape(-1).nonzero()
            queries, keys = (
                torch.stack([first, ends], 1).reshape(-1).index_select(0, used.reshape(-1))
                for first in (starts, starts + 1)
            )
        self.offsets = tuple(torch.cat([t.new_zeros(1), t]) for t in (queries, keys))

    def pack(self, padded: Tensor, width: int) -> Tensor:
        return padded.reshape(1, -1, width).index_select(1, self.places)

    def pad(self, packed: Tensor, width: int) -> Tensor:
        kept = self.kept.long()
        # On CUDA, ONNX Runtime's CumSum is slow along a long axis, such as the whole batch.
        rows = (kept.cumsum(1) + self.starts[:, None]) * kept
        return torch.cat([packed.new_zeros(1, width), packed.reshape(-1, width)])[rows]

    def pack_any(self, value: Any) -> Any:
        """A layer's argument, such as rotary angles, if it has an entry for each token."""
        if type(value) in (tuple, list):
            return type(value)(map(self.pack_any, value))
        if not isinstance(value, Tensor) or value.dim() not in (2, 3):
            return value
        if id(value) not in self._packed:
            (batch, tokens), (rows, columns) = self.kept.shape, value.shape[:2]
            if columns != tokens or (rows != batch and rows != 1):
                return value
            places = self.places if rows == batch else self.places % tokens
            flat = value.reshape(1, -1, *map(int, value.shape[2:]))
            self._packed[id(value)] = value, flat.index_select(1, places)
        return self._packed[id(value)][1]

    def attend(self, call: Call) -> Any:
        """A bias, or a mask with a row for each query, needs the padding back for the moment."""
        q, k, v = (call[name].transpose(1, 2) for name in "qkv")
        options, heads, size = options_of(call), int(q.shape[2]), int(v.shape[3])
        if not needs_padding(call):
            rows = (t.reshape(-1, *map(int, t.shape[2:])) for t in (q, k, v))
            out: Any = functional.packed_attention(*rows, *self.offsets, **options)
        else:
            q, k, v = (self._pad_heads(t).transpose(1, 2) for t in (q, k, v))
            out = functional.attention(q, k, v, call["mask"], bias=call["bias"], **options)
            out = self.pack(out.transpose(1, 2), heads * size)
        return out.reshape(1, -1, heads, size).transpose(1, 2)

    def _pad_heads(self, packed: Tensor) -> Tensor:
        heads, size = map(int, packed.shape[2:])
        return self.pad(packed, heads * size).reshape(*self.kept.shape, heads, size)

    @contextlib.contextmanager
    def around(self, layers: list[torch.nn.Module]) -> Iterator[None]:
        """`layers` are in the order of their calls, so a shared one is there several times."""
        calls = 0

        def before(_: Any, args: Any, kwargs: dict[str, Any]) -> Any:
            hidden = args[0] if args else kwargs["hidden_states"]
            own = self.pack(hidden, int(hidden.shape[2])) if calls == 0 else hidden
            self._packed[id(hidden)] = hidden, own
            packed = {name: self.pack_any(value) for name, value in kwargs.items()}
            return self.pack_any(args), packed

        def after(_: Any, __: Any, result: Any) -> Any:
            nonlocal calls
            if (calls := calls + 1) < len(layers):
                return result
            hidden = result if isinstance(result, Tensor) else result[0]
            self.padded = self.pad(hidden, int(hidden.shape[2]))
            return self.padded if hidden is result else (self.padded, *result[1:])

        with contextlib.ExitStack() as hooks, intercepted(self.attend):
            for layer in set(layers):
                hooks.enter_context(layer.register_forward_pre_hook(before, with_kwargs=True))
                hooks.enter_context(layer.register_forward_hook(after))
            yield


def needs_padding(call: Call) -> bool:
    return call["bias"] is not None or (call["mask"] is not None and call["mask"].shape[-2] != 1)
