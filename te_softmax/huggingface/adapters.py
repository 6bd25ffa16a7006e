"""PEFT's adapters, such as LoRA, which an export merges into the weights."""

import importlib
import json
import sys
from pathlib import Path
from typing import Any

import torch
from transformers.utils import find_adapter_config_file

from onnx_ops.artifact import manifest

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
        self.base = config.get("base_model_name_or_path")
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

    def load_onto(self, model: Any) -> Any:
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


@torch.no_grad()
def merge(model: torch.nn.Module) -> None:
    """Replaces each adapted layer with a plain one, which has weights of its own."""
    if "peft" not in sys.modules:
        return
    from peft.tuners.tuners_utils import BaseTunerLayer
    from peft.utils.other import AuxiliaryTrainingWrapper

    for name, layer in list(model.named_children()):
        if not isinstance(layer, BaseTunerLayer | AuxiliaryTrainingWrapper):
            merge(layer)
            continue
        merges = not layer.disable_adapters
        for part in layer.modules():  # they may be the caller's, or tied to another layer's
            for key, weight in part.named_parameters(recurse=False):
                setattr(part, key, torch.nn.Parameter(weight.clone(), requires_grad=False))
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
        model.set_submodule(name, plain)
