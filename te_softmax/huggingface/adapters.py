"""PEFT's adapters, such as LoRA, which an export merges into the weights."""

import importlib
import json
import sys
from pathlib import Path
from typing import Any

import torch
from transformers.utils import find_adapter_config_file

from onnx_ops.artifact import manifest
from te_softmax.folders.weights import cast

CONFIG = "adapter_config.json"
_TASKS = {
    "CAUSAL_LM": manifest.GENERATION,
    "FEATURE_EXTRACTION": manifest.FEATURES,
    "SEQ_CLS": manifest.SEQUENCE_CLASSIFICATION,
    "TOKEN_CLS": manifest.TOKEN_CLASSIFICATION,
    "QUESTION_ANS": manifest.QUESTION_ANSWERING,
}
_PREFIX = "base_model.model."
_CLASSIFIERS = ("classifier.weight", "classifier.out_proj.weight", "score.weight")


class Adapter:
    """A checkpoint that holds an adapter, and names the model that it is for."""

    def __init__(self, name: str, config: dict[str, Any]) -> None:
        try:
            self._peft = importlib.import_module("peft")
        except ImportError:
            raise ImportError(
                "it is an adapter, which needs peft; run `pip install peft`"
            ) from None
        self._name, self._task = name, _TASKS.get(config.get("task_type") or "")
        has_model = Path(name, "config.json").is_file()  # which transformers then prefers
        self.base: str = name if has_model else config.get("base_model_name_or_path") or ""
        if not self.base:
            raise ValueError(f"its {CONFIG} names no base model; load it and export that object")
        self._weights = self._peft.load_peft_weights(name, device="cpu")

    def has(self, weight: str) -> bool:
        return _PREFIX + weight in self._weights

    def prepare(self, config: Any, task: str | None) -> str | None:
        """Sizes the base model's config for a head that the adapter brings, and gives the task."""
        for name in _CLASSIFIERS:
            if self.has(name):
                config.num_labels = len(self._weights[_PREFIX + name])
        return task or self._task

    def _add_tokens(self, model: Any) -> None:
        """An adapter that was trained with more tokens brings the whole tables."""
        tables, rows = (model.get_input_embeddings(), model.get_output_embeddings()), set()
        for name, layer in model.named_modules():
            if layer in tables:
                keys = (f"{_PREFIX}{name}{inner}.weight" for inner in ("", ".base_layer"))
                rows |= {len(self._weights[key]) for key in keys if key in self._weights}
        if rows and max(rows) != len(tables[0].weight):
            model.resize_token_embeddings(max(rows), mean_resizing=False)

    def load_onto(self, model: Any) -> Any:
        self._add_tokens(model)
        adapted = self._peft.PeftModel.from_pretrained(model, self._name, torch_device="cpu")
        loaded = self._peft.get_peft_model_state_dict(adapted, save_embedding_layers=False)
        if lacking := sorted(loaded.keys() - self._weights.keys()):
            raise ValueError(f"it lacks {lacking[0]}; pass the task that it was trained for")
        return unwrapped(adapted)


def find(name: str) -> Adapter | None:
    path = find_adapter_config_file(name)
    return None if path is None else Adapter(name, json.loads(Path(path).read_bytes()))


def unwrapped(model: Any) -> Any:
    """The transformers model inside a PEFT model, with the adapter's layers still in it."""
    if "peft" not in sys.modules or not isinstance(model, sys.modules["peft"].PeftModel):
        return model
    config = model.active_peft_config
    if config.is_prompt_learning or getattr(config, "is_adaption_prompt", False):
        raise ValueError(
            f"cannot export a {config.peft_type.value} adapter: it adds tokens of its own, and "
            "only an adapter that merges into the weights, such as LoRA, can be exported"
        )
    return model.get_base_model()


def _share_config(model: Any) -> None:
    """A layer that LoRA replicated has a copy, which would keep its own kind of attention."""
    adapters = getattr(model, "peft_config", {}).values()
    if any(getattr(adapter, "layer_replication", None) for adapter in adapters):
        for layer in model.modules():
            if type(getattr(layer, "config", None)) is type(model.config):
                layer.config = model.config


def merge(model: torch.nn.Module, dtype: torch.dtype) -> None:
    """Replaces each adapted layer with a plain one, which has weights of its own in `dtype`.

    They are merged in float32, since a half type would round a small adapter away.
    """
    if "peft" in sys.modules:
        _share_config(model)
        _merge_layers(model, dtype)


@torch.no_grad()
def _merge_layers(model: torch.nn.Module, dtype: torch.dtype) -> None:
    from peft.tuners.tuners_utils import BaseTunerLayer
    from peft.utils.other import AuxiliaryTrainingWrapper

    for name, layer in list(model.named_children()):
        if not isinstance(layer, BaseTunerLayer | AuxiliaryTrainingWrapper):
            _merge_layers(layer, dtype)
            continue
        merges = not layer.disable_adapters
        for part in layer.modules():  # they may be the caller's, or tied to another layer's
            for key, weight in part.named_parameters(recurse=False):
                wide = torch.float32 if weight.is_floating_point() else weight.dtype
                setattr(part, key, torch.nn.Parameter(weight.to(wide, copy=True), False))
        if hasattr(layer, "unload_and_optionally_merge_module"):
            if not merges and isinstance(layer, AuxiliaryTrainingWrapper):
                plain = layer.original_module
            else:
                plain = layer.unload_and_optionally_merge_module(
                    merge=merges, safe_merge=False, adapter_names=None
                )
        else:
            if merges and not layer.merged:
                layer.merge()
            plain = layer.get_base_layer()
        model.set_submodule(name, cast(plain, dtype))
