"""transformers' own ONNX exporter, with a greedy loop over its prefill and decode graphs."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers import exporters

from harness.sessions import cpu_options


def _inputs(ids: Tensor) -> dict[str, Any]:
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids)}


def export(model: Any, ids: Tensor, folder: Path, fusions: str | None) -> None:
    exporter = exporters.OnnxExporter()
    method = exporter.export_for_generation if model.can_generate() else exporter.export
    config = exporters.OnnxConfig(dynamic=True, ort_fusions=fusions)
    method(model, _inputs(ids), config).save_pretrained(folder)


def _load(folder: Path) -> Any:
    return exporters.ExportedModel.from_pretrained(
        folder, device="cpu", session_options=cpu_options()
    )


def encoder(folder: Path) -> Callable[[Tensor], Tensor]:
    model = _load(folder)
    return lambda ids: model(**_inputs(ids)).last_hidden_state


def decoder(folder: Path, source: Any) -> Callable[[list[int], int], list[int]]:
    runners = _load(folder).runners

    def generate(prompt: list[int], count: int) -> list[int]:
        tokens, cache = list(prompt), transformers.DynamicCache(config=source.config)
        for step in range(count):
            runner, first = runners["decode" if step else "prefill"], step and len(tokens) - 1
            given = {
                "input_ids": torch.tensor([tokens[first:]]),
                "attention_mask": torch.ones(1, len(tokens), dtype=torch.int64),
                "position_ids": torch.arange(first, len(tokens))[None],
                "cache": cache,
            }
            result = runner(
                **{name: given[name] for name in given if name in runner.metadata.kwargs}
            )
            tokens.append(int(result.logits[0, -1].argmax()))
            cache = result.cache
        return tokens[len(prompt) :]

    return generate
