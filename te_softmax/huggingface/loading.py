"""Loads and checks what `export_pretrained` is given."""

import contextlib
import copy
import os
import textwrap
import warnings
from collections.abc import Iterator
from typing import Any

import tokenizers
import torch
import transformers

from onnx_ops.artifact import manifest
from onnx_ops.artifact.manifest import DTYPE_NAMES, FEATURES, GENERATION, TASKS

DECODERS = ("gpt2", "llama", "mistral", "qwen2")
ENCODERS = ("bert", "distilbert", "roberta")
# The end of a transformers class's name, after "For".
_HEADS = {
    GENERATION: "CausalLM",
    FEATURES: "",
    manifest.SEQUENCE_CLASSIFICATION: "SequenceClassification",
    manifest.TOKEN_CLASSIFICATION: "TokenClassification",
    manifest.QUESTION_ANSWERING: "QuestionAnswering",
    manifest.MASKED_LM: "MaskedLM",
}


def dtype(given: torch.dtype | str | None) -> torch.dtype:
    name = "float32" if given is None else str(given).removeprefix("torch.")
    if name not in DTYPE_NAMES:
        raise ValueError(f"dtype is {given!r}; expected float32, float16 or bfloat16")
    return getattr(torch, DTYPE_NAMES[name])


def _obstacle(config: Any) -> str | None:
    """Why a graph of ours would not mean what this model does."""
    rope = (getattr(config, "rope_parameters", None) or {}).get("rope_type", "default")
    if any(getattr(config, name, False) for name in ("is_encoder_decoder", "add_cross_attention")):
        return "it has cross-attention, for which a folder has no inputs"
    if any(getattr(config, name, None) for name in ("num_local_experts", "num_experts")):
        return "it routes tokens to experts, and an export would keep the example's routes"
    if config.model_type not in DECODERS + ENCODERS:
        return f"only {', '.join(DECODERS + ENCODERS)} are known to export faithfully"
    if getattr(config, "quantization_config", None):
        return "its weights are quantised"
    if "dynamic" in rope or rope == "longrope":
        return f"its {rope!r} rotary frequencies change with the length, and a cache's would not"
    if config.model_type in ENCODERS and getattr(config, "is_decoder", False):
        return "it is an encoder set up as a decoder"
    if config.model_type in DECODERS and not getattr(config, "is_causal", True):
        return "it is a decoder set up to look ahead"
    if config.model_type == "roberta" and config.pad_token_id is None:
        return "it has no pad_token_id, from which its positions count"
    if getattr(config, "position_embedding_type", "absolute") != "absolute":
        return "its relative positions would change when the padding is dropped"
    return None


def _task(config: Any, architecture: str, wanted: str | None) -> str:
    if obstacle := _obstacle(config):
        raise ValueError(
            f"cannot export a {config.model_type!r} model: {obstacle}. For other models, use "
            "attn_implementation='te_softmax' and te_softmax.export"
        )
    is_decoder = config.model_type in DECODERS
    possible = [task for task in TASKS if (task == GENERATION) == is_decoder]
    if wanted is not None and wanted not in possible:
        raise ValueError(
            f"a {config.model_type!r} model cannot do {wanted!r}, only {', '.join(possible)}"
        )
    head = architecture.partition("For")[2]
    if wanted or (is_decoder and not head):
        return wanted or GENERATION
    for task in possible:
        if _HEADS[task] == head.replace("PreTraining", ""):
            return task
    raise ValueError(
        f"cannot export the head of {architecture}; pass a task: {', '.join(possible)}"
    )


def cast(model: Any, dtype: torch.dtype) -> Any:
    """Buffers keep their type, as in `from_pretrained`: rotary frequencies need float32."""
    for weight in model.parameters():
        weight.data = weight.data.to(dtype)
    return model


def _fix_outputs(config: Any) -> None:
    """A config may change what the model returns, which for a folder is fixed."""
    for name in ("output_attentions", "output_hidden_states"):
        if getattr(config, name, False):
            warnings.warn(f"{name} is set, but an export has no such output", stacklevel=1)
            setattr(config, name, False)
    config.return_dict = True


def _copied(given: Any, wanted: str | None) -> tuple[Any, str]:
    name = next(c.__name__ for c in type(given).__mro__ if c.__module__.startswith("transformers."))
    task = _task(given.config, name, wanted)
    if task == GENERATION and given.get_output_embeddings() is None:
        raise ValueError(
            f"{type(given).__name__} has no language-model head; load it with AutoModelForCausalLM"
        )
    if task not in (GENERATION, FEATURES) and not name.endswith(_HEADS[task]):
        raise ValueError(f"{name} has no head for {task}; load it with AutoModelFor{_HEADS[task]}")
    own = copy.deepcopy(given.base_model if task == FEATURES else given).cpu()
    _fix_outputs(own.config)
    return own, task


@contextlib.contextmanager
def _reading(what: str) -> Iterator[None]:
    """Each library and file format fails in its own way, and some at great length."""
    try:
        yield
    except Exception as error:
        reason = " ".join(str(error).split())
        if "trust_remote_code" in reason:
            reason = (
                "it would run code from its repository. If you trust that, pass "
                "--trust-remote-code, or trust_remote_code=True"
            )
        elif isinstance(error, MemoryError) or "allocate memory" in reason:
            reason = "there is not enough memory; free some, or export it as float16"
        elif not isinstance(error, OSError | ValueError | ImportError):
            reason = (
                f"its files are damaged or do not agree ({type(error).__name__}: {reason[:150]})"
            )
        kind = OSError if isinstance(error, OSError) else ValueError
        raise kind(f"cannot load {what}: {textwrap.shorten(reason, 280)}") from error


def _loaded(name: str, dtype: torch.dtype, wanted: str | None, trusted: bool) -> tuple[Any, str]:
    if not os.path.isdir(name) and (
        os.path.exists(name) or name.startswith((".", "/")) or not name
    ):
        raise FileNotFoundError(
            f"{name!r} is not a folder; expected a checkpoint folder or a model's name on the Hub"
        )
    if os.path.isdir(name) and not os.path.isfile(os.path.join(name, "config.json")):
        raise FileNotFoundError(f"{name} is not a transformers checkpoint: it has no config.json")
    with _reading(name):
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=trusted)
    _fix_outputs(config)
    task = _task(config, (config.architectures or [""])[0], wanted)
    loader = getattr(transformers, "AutoModel" + (_HEADS[task] and f"For{_HEADS[task]}"))
    with _reading(name):
        model, report = loader.from_pretrained(
            name,
            config=config,
            dtype=dtype,
            trust_remote_code=trusted,
            attn_implementation="sdpa",  # a config could name a kernel to download and run
            output_loading_info=True,
        )
    missing = sorted(report["missing_keys"])
    if task == FEATURES and missing and all(key.startswith("pooler.") for key in missing):
        model.pooler = None
    elif missing:
        raise ValueError(
            f"{name} lacks the weights {missing[:3]}, which would be random; export a checkpoint "
            f"that was trained for {task}"
        )
    return model, task


def model(given: object, dtype: torch.dtype, task: str | None, trusted: bool) -> tuple[Any, str]:
    """A model on the CPU that is ours to change, and its task."""
    if isinstance(given, transformers.PreTrainedModel):
        own, task = _copied(given, task)
    elif isinstance(given, str | os.PathLike):
        own, task = _loaded(os.path.expanduser(given), dtype, task, bool(trusted))
    else:
        raise TypeError(
            f"name_or_model is a {type(given).__name__}; expected a transformers model or its "
            "name. Export other models with te_softmax.export"
        )
    for layer in own.modules():
        if hasattr(layer, "chunk_size_feed_forward"):
            layer.chunk_size_feed_forward = 0  # it changes no result, and a trace cannot follow it
    return cast(own, dtype).eval(), task


def _lacks_a_tokenizer(checkpoint: str) -> bool:
    if not os.path.isdir(checkpoint):  # a loaded model may have no name, or outlive its folder
        return not checkpoint or checkpoint.startswith((".", "/"))
    return not any(name.startswith(("tokenizer", "vocab")) for name in os.listdir(checkpoint))


def tokenizer(given: Any, model_name: str, trust_remote_code: bool) -> Any:
    """None only if none was given and the model has none."""
    if given is None or isinstance(given, str | os.PathLike):
        name = os.path.expanduser(given or model_name or "")
        if given is None and _lacks_a_tokenizer(name):
            return None
        with _reading(f"the tokenizer of {name}"):
            loaded = transformers.AutoTokenizer.from_pretrained(
                name, trust_remote_code=bool(trust_remote_code)
            )
        # For a model without tokenizer files, transformers makes one of special tokens alone.
        if len(loaded) <= len(loaded.all_special_ids):
            if given is None:
                return None
            raise ValueError(f"{given} holds no tokenizer")
        given = loaded
    if not isinstance(backend(given), tokenizers.Tokenizer):
        raise TypeError(
            f"tokenizer is a {type(given).__name__}; expected one backed by the tokenizers library"
        )
    return given


def backend(tokenizer: Any) -> Any:
    return getattr(tokenizer, "backend_tokenizer", tokenizer)
