"""Reads what a sentence-transformers checkpoint does around its transformer."""

import dataclasses
import json
import os
import warnings
from pathlib import Path
from typing import Any

import onnx_ir as ir
import safetensors.torch
import torch
from transformers.utils import cached_file

from onnx_ops.artifact.manifest import (
    FEATURES,
    POOLING_FILE,
    SEQUENCE_CLASSIFICATION,
    Manifest,
    check_sentences,
)
from onnx_ops.embedding.pooling import ACTIVATIONS, MODES, Pooling
from te_softmax.folders.reading import reading
from te_softmax.huggingface import tasks

_OLD_MODES = {
    "cls_token": "cls",
    "max_tokens": "max",
    "mean_tokens": "mean",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "weightedmean_tokens": "weightedmean",
    "lasttoken": "lasttoken",
}
_OLD_NAMES = ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta")
# The settings that each module may have. Any other must be switched off.
_SETTINGS = {
    "Transformer": """max_seq_length do_lower_case transformer_task modality_config
        module_output_name unpad_inputs""",
    "Pooling": "embedding_dimension word_embedding_dimension pooling_mode include_prompt "
    + " ".join(f"pooling_mode_{name}" for name in _OLD_MODES),
    "Dense": "in_features out_features bias activation_function use_residual",
    "Normalize": "",
    "LayerNorm": "dimension",
    "Dropout": "dropout",
}


class _UnknownError(Exception):
    pass


def _file(name: str, path: str) -> str | None:
    if not name or (name.startswith((".", "/")) and not os.path.isdir(name)):
        return None  # a loaded model may have no name, or outlive its folder
    return cached_file(name, path.lstrip("/"), _raise_exceptions_for_missing_entries=False)


def _json(name: str, path: str) -> Any:
    return json.loads(Path(file).read_bytes()) if (file := _file(name, path)) else {}


def is_embedder(name: str) -> bool:
    with reading(name):
        return any(module["type"].endswith(".Pooling") for module in _json(name, "modules.json"))


def home(name: str, base: str) -> str:
    """The checkpoint that has the modules. An adapter with none keeps its base model's."""
    with reading(name):
        return name if name == base or _file(name, "modules.json") else base


def transformer_folder(name: str) -> str:
    """Older checkpoints keep the transformer in a folder of its own."""
    with reading(name):
        modules = _json(name, "modules.json") if os.path.isdir(name) else []
        return os.path.join(name, modules[0]["path"]) if modules and modules[0]["path"] else name


def _weights(name: str, folder: str) -> dict[str, Any]:
    if file := _file(name, f"{folder}/model.safetensors"):
        state = safetensors.torch.load_file(file)
    elif file := _file(name, f"{folder}/pytorch_model.bin"):
        state = torch.load(file, "cpu", weights_only=True)
    else:
        raise FileNotFoundError(f"{folder} has no weights")
    return {key: weight.float().numpy() for key, weight in state.items()}


def _checked(kind: str, config: dict[str, Any]) -> dict[str, Any]:
    for key, value in config.items():
        if value and value != "sentence_embedding" and key not in _SETTINGS[kind].split():
            raise _UnknownError(f"its {kind} module has {key}={value!r:.80}")
    return config


def _modes(config: dict[str, Any]) -> list[str]:
    old = [mode for key, mode in _OLD_MODES.items() if config.get(f"pooling_mode_{key}")]
    modes = config.get("pooling_mode") or old or "mean"
    modes = [modes] if isinstance(modes, str) else modes
    if unknown := set(modes) - set(MODES):
        raise _UnknownError(f"it pools by {min(unknown)!r}")
    return modes


def _transformer_settings(name: str, folder: str) -> dict[str, Any]:
    configs = (_json(name, f"{folder}/sentence_{family}_config.json") for family in _OLD_NAMES)
    config = _checked("Transformer", next(filter(None, configs), {}))
    inputs = config.get("modality_config", {})
    output = inputs.get("text", {}).get("method_output_name")
    if "message" in inputs or output not in (None, "last_hidden_state", "logits"):
        raise _UnknownError(f"its Transformer module has modality_config={inputs!r:.160}")
    whole = _json(name, "config_sentence_transformers.json")
    return {
        "max_length": config.get("max_seq_length") or None,
        "lower_case": bool(config.get("do_lower_case")),
        "prompts": whole.get("prompts") or {},
        "default_prompt": whole.get("default_prompt_name"),
        "size": whole.get("truncate_dim"),
    }


def _read(name: str, modules: Any, task: str) -> tuple[dict[str, Any], ir.Model | None]:
    kinds = [module["type"].rpartition(".")[2] for module in modules]
    for module, kind in zip(modules, kinds, strict=True):
        if not module["type"].startswith("sentence_transformers.") or kind not in _SETTINGS:
            raise _UnknownError(f"it has the module {module['type']}")
    start = ["Transformer", "Pooling"] if task == FEATURES else ["Transformer"]
    rest = set(kinds[len(start) :])
    if kinds[: len(start)] != start or rest & set(start) or (rest and task != FEATURES):
        raise _UnknownError(f"its modules are {', '.join(kinds)}")
    settings = _transformer_settings(name, modules[0]["path"])
    if task != FEATURES:
        return settings, None

    for module, kind in zip(modules[1:], kinds[1:], strict=True):
        config = _checked(kind, _json(name, f"{module['path']}/config.json"))
        if kind == "Pooling":
            pooling = Pooling(_modes(config))
            settings["pools_prompt"] = bool(config.get("include_prompt", True))
        elif kind == "Dense":
            function = config.get("activation_function", "torch.nn.Tanh")
            if not function.startswith("torch.") or function.split(".")[-1] not in ACTIVATIONS:
                raise _UnknownError(f"its Dense module has the activation {function}")
            weights = _weights(name, module["path"])
            pooling.dense(weights, function.split(".")[-1], config.get("use_residual", False))
        elif kind == "LayerNorm":
            pooling.layer_norm(_weights(name, module["path"]))
        elif kind == "Normalize":
            pooling.normalize()
    return settings, pooling.model()


def describe(
    name: str, model: Any, tokenizer: Any, manifest: Manifest
) -> tuple[Manifest, ir.Model | None]:
    """The manifest with its `sentences`, and the graph that pools, if the checkpoint has one."""
    if manifest.task not in (FEATURES, SEQUENCE_CLASSIFICATION):
        return manifest, None
    architecture = (model.config.architectures or [""])[0]
    is_causal = architecture.endswith("ForCausalLM") and not tasks.is_encoder(model.config)
    settings: dict[str, Any] = {"pooling": "lasttoken" if is_causal else "mean"}
    pooling = None
    with reading(f"the sentence-transformers modules of {name}"):
        try:
            modules = _json(name, "modules.json")
            # A classifier that was trained from an embedder has no use for its pooling.
            if modules and (manifest.task == FEATURES or not is_embedder(name)):
                settings, pooling = _read(name, modules, manifest.task)
                check_sentences(settings)
            elif manifest.task == FEATURES and manifest.source is None:
                settings["is_guess"] = True
        except _UnknownError as error:
            settings = {"refusal": f"{error}, which te_softmax does not implement"}
            warnings.warn(
                f"onnx_ops.Encoder will refuse this folder, since {settings['refusal']}. Its graph "
                "holds the transformer alone",
                stacklevel=4,
            )
    names = getattr(tokenizer, "model_input_names", None)
    settings["token_types"] = names is None or "token_type_ids" in names
    graphs = manifest.graphs | ({} if pooling is None else {"pooling": POOLING_FILE})
    return dataclasses.replace(manifest, sentences=settings, graphs=graphs), pooling
