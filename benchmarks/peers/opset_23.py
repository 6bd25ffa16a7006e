"""A decoder's step as `torch.onnx.export` writes it, with every tensor left on the GPU."""

from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

import onnx_ops
from harness.sessions import bound_run
from harness.timing import Call


class _Step(torch.nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, input_ids: Tensor, *past: Tensor) -> tuple[Tensor, ...]:
        cache = transformers.DynamicCache(list(zip(past[::2], past[1::2], strict=True)))
        # ONNX's RotaryEmbedding does not broadcast the positions, which by default are one row.
        is_rotary = hasattr(self.model.base_model, "rotary_emb")
        positions = torch.full_like(input_ids, past[0].shape[2]) if is_rotary else None
        logits = self.model(
            input_ids, position_ids=positions, past_key_values=cache, use_cache=True
        ).logits
        return logits, *(t for layer in cache.layers for t in (layer.keys, layer.values))


def export(model: Any, path: Path) -> Path:
    """Batch and cache length are dynamic, as generation needs; the single new token is fixed."""
    config = model.config
    heads = config.num_attention_heads
    shape = (2, getattr(config, "num_key_value_heads", heads), 7, config.hidden_size // heads)
    past = [torch.zeros(shape, dtype=model.dtype) for _ in range(2 * config.num_hidden_layers)]
    torch.onnx.export(
        _Step(model).eval(),
        (torch.zeros(2, 1, dtype=torch.int64), *past),
        path,
        opset_version=23,
        verbose=False,
        dynamic_shapes=({0: "batch"}, tuple({0: "batch", 2: "past"} for _ in past)),
    )
    return path


def step(path: Path, last: Tensor, past: list[Tensor], logits: Tensor) -> Call:
    session = onnx_ops.session(path, device="cuda", fused=False)
    present = [t.new_empty(*t.shape[:2], t.shape[2] + 1, t.shape[3]) for t in past]
    inputs = zip((arg.name for arg in session.get_inputs()), [last, *past], strict=True)
    outputs = zip((arg.name for arg in session.get_outputs()), [logits, *present], strict=True)
    return bound_run(session, dict(inputs), dict(outputs))
