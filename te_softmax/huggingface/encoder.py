"""An encoder as a graph that takes padded batches and runs its layers on the real tokens alone."""

import functools
from typing import Any

import torch
from torch import Tensor

from onnx_ops.artifact.manifest import (
    FEATURES,
    QUESTION_ANSWERING,
    SEQUENCE_CLASSIFICATION,
    Manifest,
)
from onnx_ops.passes.input_checks import check_encoder
from te_softmax.huggingface import attention, heads
from te_softmax.huggingface.trace import Trace

_TOKENS = {0: "batch", 1: "tokens"}


def input_names(model: Any) -> list[str]:
    has_types = getattr(model.config, "type_vocab_size", 0) > 1 or model.config.model_type == "bert"
    return ["input_ids", "attention_mask", *["token_type_ids"] * has_types]


def output_axes(model: Any, task: str) -> dict[str, dict[int, str]]:
    if task == FEATURES:
        pooled = {"pooler_output": {0: "batch"}} if getattr(model, "pooler", None) else {}
        return {"last_hidden_state": _TOKENS, **pooled}
    if task == QUESTION_ANSWERING:
        return {"start_logits": _TOKENS, "end_logits": _TOKENS}
    return {"logits": {0: "batch"} if task == SEQUENCE_CLASSIFICATION else _TOKENS}


class _Packing:
    """Where the tokens of a padded batch go.

    A head that reads position 0 gets it even if it is padding, as in transformers, where that
    position attends and is not attended to. Its key then forms a sequence with no queries.
    """

    def __init__(self, real: Tensor, keeps_first: bool) -> None:
        self.kept = real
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


def _layers(model: Any) -> Any:
    body = model.base_model
    return (body.transformer if model.config.model_type == "distilbert" else body.encoder).layer


@torch.no_grad()
def _fold_biases(model: Any) -> None:
    """Saves two passes over memory in each layer.

    The keys' bias adds the same to all scores of a row, which softmax ignores. The weights add up
    to 1, so the values' bias comes out whole, and can join that of the projection after it.
    """
    names = ("k_lin", "v_lin", "out_lin")
    if model.config.model_type != "distilbert":
        names = ("self.key", "self.value", "output.dense")
    for layer in _layers(model):
        key, value, out = map(layer.attention.get_submodule, names)
        shifted = out.bias.double() + out.weight.double() @ value.bias.double()
        out.bias = torch.nn.Parameter(shifted.to(out.bias.dtype))
        key.bias = value.bias = None


class _Unpadded(torch.nn.Module):
    def __init__(self, model: Any, task: str) -> None:
        super().__init__()
        self.model, self.inputs, self.outputs = model, input_names(model), output_axes(model, task)
        self.pools = task == SEQUENCE_CLASSIFICATION or "pooler_output" in self.outputs
        layers, width = _layers(model), model.config.hidden_size
        layers[0].register_forward_pre_hook(
            lambda _, inputs: (self.packing.pack(inputs[0], width), *inputs[1:])
        )
        layers[-1].register_forward_hook(lambda _, inputs, out: self.packing.pad(out, width))

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        inputs = dict(zip(self.inputs, tensors, strict=True))
        real = inputs["attention_mask"] != 0
        self.packing = _Packing(real, self.pools)
        # transformers hands a mask of four axes to the attention untouched, where ours ignores it.
        inputs["attention_mask"] = real[:, None, None, :]
        if self.model.config.model_type == "roberta" and "token_type_ids" not in inputs:
            # Its own default is a lookup by position, which CUDA would not check.
            inputs["token_type_ids"] = torch.zeros_like(inputs["input_ids"])
        token = attention.OFFSETS.set(self.packing.offsets)
        try:
            results = dict(self.model(**inputs, return_dict=True))
        finally:
            attention.OFFSETS.reset(token)
        if "pooler_output" in self.outputs:
            results["last_hidden_state"] = torch.where(
                real[..., None], results["last_hidden_state"].float(), 0.0
            )
        return tuple(results[name].float() for name in self.outputs)


def trace(model: Any, manifest: Manifest) -> Trace:
    model.set_attn_implementation(attention.PACKED_NAME)
    _fold_biases(model)
    heads.keep_untransposed(model)
    module, config = _Unpadded(model, manifest.task), model.config
    inputs = {name: torch.full((3, 2), int(name == "attention_mask")) for name in module.inputs}
    counts = {"input_ids": manifest.vocab_size}
    if "token_type_ids" in inputs:
        counts["token_type_ids"] = config.type_vocab_size
    checks = functools.partial(
        check_encoder,
        counts=counts,
        max_positions=manifest.max_positions,
        unnumbered=config.pad_token_id if config.model_type == "roberta" else None,
    )
    axes = dict.fromkeys(inputs, _TOKENS) | module.outputs
    return Trace(module, inputs, list(module.outputs), axes, checks)
