"""A causal language model of transformers, in the form that `te_softmax.folders` exports."""

import dataclasses
import inspect
from typing import Any

import torch
from torch import Tensor

from onnx_ops.artifact.manifest import Manifest
from te_softmax._runtime.registry import Call
from te_softmax.folders import decoder, survey
from te_softmax.folders.calls import RefusalError
from te_softmax.folders.trace import Trace
from te_softmax.huggingface import attention, families


class Logits(torch.nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model
        self.takes_positions = any(
            "position_ids" in inspect.signature(kind.forward).parameters
            for kind in {type(part) for part in model.modules()}
        )

    def forward(self, input_ids: Tensor, position_ids: Tensor) -> Tensor:
        # Without a mask, transformers would look for packed sequences in the positions.
        inputs = {"input_ids": input_ids, "attention_mask": torch.ones_like(input_ids)}
        if self.takes_positions:
            inputs["position_ids"] = position_ids
        return self.model(**inputs, use_cache=False).logits


def _only_padding(call: Call) -> None:
    """A causal mask and a window arrive as arguments, read from the mask function."""
    if call["bias"] is not None:
        raise RefusalError("it adds a bias to its attention's scores, which a cache cannot keep")
    if call["mask"] is not None and call["mask"].shape[-2] != 1:
        raise RefusalError(
            "its attention has a mask that is neither causal nor a sliding window, such as chunks "
            "or a selection of keys, and a cache can express only those two"
        )


def prepare(model: Any, manifest: Manifest) -> tuple[Trace, Manifest]:
    """Changes the model. The manifest that it returns has the layers as attention saw them."""
    attention.register()
    model.config._attn_implementation = attention.NAME
    families.prepare(model)
    if manifest.short_context:
        families.split_longrope(model, manifest.short_context, manifest.max_positions)
    logits = Logits(model)
    found = survey.survey(logits, manifest.max_positions, _only_padding, at_full_length=False)
    manifest = dataclasses.replace(manifest, **decoder.manifest_fields(found))
    return decoder.trace(logits, found, manifest), manifest


def trace(model: Any, manifest: Manifest) -> Trace:
    return prepare(model, manifest)[0]
