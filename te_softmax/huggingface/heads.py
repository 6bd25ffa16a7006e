"""Output layers that read their weight as an embedding does, so that a tied one is stored once."""

import functools
from typing import Any

import torch
from torch import Tensor


class _Gemm(torch.autograd.Function):
    """The exporter's own form of a linear layer stores a transposed copy of the weight."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor, *bias: Tensor) -> Tensor:
        return torch.nn.functional.linear(rows, weight, *bias)

    @staticmethod
    def symbolic(g: Any, rows: Any, weight: Any, *bias: Any) -> Any:
        return g.op("Gemm", rows, weight, *bias, transB_i=1)


def _project(layer: torch.nn.Linear, hidden: Tensor) -> Tensor:
    weights = [layer.weight] if layer.bias is None else [layer.weight, layer.bias]
    if hidden.dim() == 2:
        return _Gemm.apply(hidden, *weights)
    rows = _Gemm.apply(hidden.reshape(-1, layer.in_features), *weights)
    return rows.reshape(*hidden.shape[:-1], layer.out_features)


def keep_untransposed(model: Any) -> None:
    """Changes the model's output layer, and any other that shares an embedding's weight."""
    tables = {layer.weight for layer in model.modules() if isinstance(layer, torch.nn.Embedding)}
    head = model.get_output_embeddings()
    for layer in model.modules():
        is_plain = getattr(layer.forward, "__func__", None) is torch.nn.Linear.forward
        if is_plain and (layer is head or layer.weight in tables):
            layer.forward = functools.partial(_project, layer)
