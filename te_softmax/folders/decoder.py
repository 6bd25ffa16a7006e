"""A causal language model as one graph for both the prompt and each later token."""

from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor

from onnx_ops.artifact.manifest import Manifest
from onnx_ops.passes.input_checks import check_lookups
from te_softmax import functional
from te_softmax._ops.interception import intercepted, options_of
from te_softmax._runtime.registry import Call
from te_softmax.exporting.sdpa import OurAttention
from te_softmax.folders import heads, weights
from te_softmax.folders.calls import RefusalError
from te_softmax.folders.survey import Survey
from te_softmax.folders.trace import Trace

_SHAPING = ("Reshape", "Unsqueeze", "Expand", "Concat", "Add", "Slice", "Cast")


def manifest_fields(survey: Survey) -> dict[str, Any]:
    first = survey.caches[0]
    return {
        "layers": len(survey.caches),
        "kv_heads": first.kv_heads,
        "head_size": first.key_size,
        "vocab_size": survey.vocabulary,
        "caches": survey.caches,
        "padding": "left" if survey.has_alibi else "anywhere",
    }


class _Step(torch.nn.Module):
    def __init__(self, model: torch.nn.Module, survey: Survey) -> None:
        super().__init__()
        self.model, self.survey = model, survey

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        input_ids, position_ids, attention_mask, lengths, *caches = tensors
        mask = attention_mask[:, None, None, :]
        layers = zip(self.survey.caches, caches[::2], caches[1::2], strict=True)

        def attend(call: Call) -> Any:
            layer, k_cache, v_cache = next(layers)
            # A model may rotate q and k in float32.
            q, k, v = (_as(call[name], k_cache.dtype) for name in "qkv")
            options: dict[str, Any] = options_of(call) | {"window": (layer.window, 0)}
            out = functional.cached_attention(q, k, v, k_cache, v_cache, lengths, mask, **options)
            return _as(out, call["v"].dtype)

        head = self.survey.head
        # In the survey's order, so that the same products are counted.
        with intercepted(attend), heads.LastToken(self.survey.vocabulary, head), OurAttention():
            logits = self.model(input_ids, position_ids)
        return (logits[:, -1] if head is None else logits.squeeze(1)).float(), *caches


def _as(tensor: Any, dtype: torch.dtype) -> Tensor:
    return tensor if tensor.dtype == dtype else tensor.to(dtype)


def _only_addresses(value: ir.Value) -> bool:
    """As the exporter writes `x[..., :n] = y`."""
    return all(
        node.op_type == "Shape"
        or (node.op_type, index) == ("ScatterND", 1)
        or (node.op_type in _SHAPING and _only_addresses(node.outputs[0]))
        for node, index in value.uses()
    )


def _check_graph(model: ir.Model) -> None:
    """A rule that starts at a far position may escape a short run, but not the graph."""
    for node in model.graph:
        counted = node.outputs[0]
        counts = node.op_type == "Range" and not isinstance((counted.shape or [None])[0], int)
        if counts and not _only_addresses(counted):
            raise RefusalError(
                "it counts its tokens or its rows itself, outside attention, and in a step those "
                "are not what they are in a whole sequence. It must use position_ids"
            )
    check_lookups(model)


def trace(model: torch.nn.Module, survey: Survey, manifest: Manifest) -> Trace:
    """`model` takes `input_ids` and `position_ids`, and gives logits."""
    batch, tokens, capacity, dtype = 2, 2, 5, weights.dtype(manifest.dtype)
    pasts, presents = manifest.cache_shapes("past"), manifest.cache_names("present")
    inputs = {
        "input_ids": torch.zeros(batch, tokens, dtype=torch.int64),
        "position_ids": torch.zeros(batch, tokens, dtype=torch.int64),
        "attention_mask": torch.ones(batch, capacity, dtype=torch.bool),
        "lengths": torch.zeros(batch, dtype=torch.int64),
    }
    inputs |= {
        name: torch.zeros(batch, kv_heads, capacity, size, dtype=dtype)
        for name, (kv_heads, size) in pasts.items()
    }
    axes = {
        "input_ids": {0: "batch", 1: "tokens"},
        "position_ids": {0: "batch", 1: "tokens"},
        "attention_mask": {0: "batch", 1: "capacity"},
        "lengths": {0: "batch"},
        "logits": {0: "batch"},
    }
    axes |= {name: {0: "batch", 2: "capacity"} for name in (*pasts, *presents)}
    return Trace(_Step(model, survey), inputs, ["logits", *presents], axes, _check_graph)
