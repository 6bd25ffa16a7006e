"""Output layers: only for the tokens that need them, and with a tied weight stored once."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode


class _Gemm(torch.autograd.Function):
    """The exporter's own form of a linear layer stores a transposed copy of the weight."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor, *bias: Tensor) -> Tensor:
        return F.linear(rows, weight, *bias)

    @staticmethod
    def symbolic(g: Any, rows: Any, weight: Any, *bias: Any) -> Any:
        return g.op("Gemm", rows, weight, *bias, transB_i=1)


def _linear(rows: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return _Gemm.apply(rows, weight, *([] if bias is None else [bias]))


def _project(layer: torch.nn.Linear, hidden: Tensor) -> Tensor:
    if hidden.dim() == 2:
        return _linear(hidden, layer.weight, layer.bias)
    rows = _linear(hidden.reshape(-1, layer.in_features), layer.weight, layer.bias)
    return rows.reshape(*hidden.shape[:-1], layer.out_features)


def keep_untransposed(model: Any) -> None:
    """Changes an encoder's output layer, and any other that shares an embedding's weight."""
    tables = {layer.weight for layer in model.modules() if isinstance(layer, torch.nn.Embedding)}
    head = model.get_output_embeddings()
    for layer in model.modules():
        is_plain = getattr(layer.forward, "__func__", None) is torch.nn.Linear.forward
        if is_plain and (layer is head or layer.weight in tables):
            layer.forward = functools.partial(_project, layer)


class LastToken(TorchFunctionMode):
    """Gives a decoder's head only each row's last token.

    The head is the last product of `[batch, tokens, width]` and a matrix that gives a logit for
    every word. A first run, with no `head`, counts such products in `seen`.
    """

    def __init__(self, vocabulary: int, head: int | None = None) -> None:
        super().__init__()
        self.seen, self._vocabulary, self._head = 0, vocabulary, head

    def __torch_function__(
        self,
        function: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        is_linear, kwargs = function is F.linear, kwargs or {}
        is_product = is_linear or getattr(function, "__name__", "") in ("matmul", "__matmul__")
        if is_product and [t.dim() for t in args[:2]] == [3, 2]:
            is_wide = bool(args[1].shape[0 if is_linear else 1] >= self._vocabulary)
            self.seen += is_wide
            if is_wide and self.seen == self._head:
                product = _linear if is_linear else function
                return product(args[0][:, -1], *args[1:], **kwargs).unsqueeze(1)
        return function(*args, **kwargs)
