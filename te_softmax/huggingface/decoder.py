"""A causal language model as one graph for both the prompt and each later token."""

from typing import Any

import torch
import transformers
from torch import Tensor

from onnx_ops.artifact.manifest import Manifest
from onnx_ops.passes.input_checks import check_lookups
from te_softmax.huggingface import attention, heads, loading
from te_softmax.huggingface.trace import Trace

_TANH_GELUS = ("gelu_new", "gelu_fast", "gelu_pytorch_tanh")


class _Step(torch.nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        input_ids, position_ids, attention_mask, lengths, *caches = tensors
        token = attention.CACHES.set(attention.Caches(caches, lengths))
        try:
            # transformers hands a mask of four axes to the attention untouched.
            mask = attention_mask[:, None, None, :]
            outputs = self.model.base_model(
                input_ids, position_ids=position_ids, attention_mask=mask, use_cache=False
            )
        finally:
            attention.CACHES.reset(token)
        logits = self.model.get_output_embeddings()(outputs[0][:, -1])
        return logits.float(), *caches


def _as_linear(layer: Any) -> torch.nn.Linear:
    """transformers' Conv1D exports with a Reshape on each side."""
    linear = torch.nn.Linear(layer.nx, layer.nf, device="meta")
    linear.weight, linear.bias = torch.nn.Parameter(layer.weight.T), layer.bias
    return linear


def _prepare(model: Any) -> None:
    model.set_attn_implementation(attention.CACHED_NAME)
    for name, module in list(model.named_modules()):
        if isinstance(module, transformers.pytorch_utils.Conv1D):
            model.set_submodule(name, _as_linear(module))
    heads.keep_untransposed(model)
    if getattr(model.config, "activation_function", None) in _TANH_GELUS:
        for block in model.base_model.h:  # one node in place of eight
            block.mlp.act = torch.nn.GELU(approximate="tanh")


def trace(model: Any, manifest: Manifest) -> Trace:
    _prepare(model)
    batch, tokens, capacity, dtype = 2, 2, 5, loading.dtype(manifest.dtype)
    pasts, presents = manifest.cache_names("past"), manifest.cache_names("present")
    inputs = {
        "input_ids": torch.zeros(batch, tokens, dtype=torch.int64),
        "position_ids": torch.zeros(batch, tokens, dtype=torch.int64),
        "attention_mask": torch.ones(batch, capacity, dtype=torch.bool),
        "lengths": torch.zeros(batch, dtype=torch.int64),
    }
    inputs |= {
        name: torch.zeros(batch, manifest.kv_heads, capacity, manifest.head_size, dtype=dtype)
        for name in pasts
    }
    axes = {
        "input_ids": {0: "batch", 1: "tokens"},
        "position_ids": {0: "batch", 1: "tokens"},
        "attention_mask": {0: "batch", 1: "capacity"},
        "lengths": {0: "batch"},
        "logits": {0: "batch"},
    }
    axes |= {name: {0: "batch", 2: "capacity"} for name in pasts + presents}
    return Trace(_Step(model), inputs, ["logits", *presents], axes, check_lookups)
