"""Loads what `export_pretrained` is given, as a model with eager attention."""

import os
import warnings
from typing import Any

import torch
import transformers

from onnx_ops.artifact.manifest import FEATURES, GENERATION, SEQUENCE_CLASSIFICATION
from te_softmax.folders import weights
from te_softmax.folders.reading import reading
from te_softmax.folders.tokenizer import backend as backend
from te_softmax.folders.tokenizer import load
from te_softmax.folders.weights import cast as cast
from te_softmax.folders.weights import dtype as dtype
from te_softmax.huggingface import adapters, sentences, tasks

tokenizer = load
# Released names. They limit nothing.
DECODERS, ENCODERS = ("gpt2", "llama", "mistral", "qwen2"), ("bert", "distilbert", "roberta")


def _fix_outputs(config: Any) -> None:
    """A config may change what the model returns, which for a folder is fixed."""
    for name in ("output_attentions", "output_hidden_states"):
        if getattr(config, name, False):
            warnings.warn(f"{name} is set, but an export has no such output", stacklevel=1)
            setattr(config, name, False)
    config.return_dict = True


def _copied(given: Any, wanted: str | None) -> tuple[Any, str]:
    classes = [kind.__name__ for kind in type(given).__mro__ if "PreTrained" not in kind.__name__]
    name = next((name for name in classes if hasattr(transformers, name)), classes[0])
    has_head = given.get_output_embeddings() is not None
    if wanted is None and has_head and given.can_generate() and not tasks.is_encoder(given.config):
        wanted = GENERATION
    task = tasks.choose(given.config, name, wanted)
    if task == GENERATION and not has_head:
        raise ValueError(
            f"{type(given).__name__} has no language-model head; load it with AutoModelForCausalLM"
        )
    if task not in (GENERATION, FEATURES) and not name.endswith(head := tasks.HEADS[task]):
        raise ValueError(f"{name} has no head for {task}; load it with AutoModelFor{head}")
    own = weights.sharing_copy(given.base_model if task == FEATURES else given)
    _fix_outputs(own.config)
    return own, task


def _require_checkpoint(name: str) -> None:
    if not os.path.isdir(name) and (
        os.path.exists(name) or name.startswith((".", "/")) or not name
    ):
        raise FileNotFoundError(
            f"{name!r} is not a folder; expected a checkpoint folder or a model's name on the Hub"
        )
    if os.path.isdir(name) and not {"config.json", adapters.CONFIG} & set(os.listdir(name)):
        raise FileNotFoundError(f"{name} is not a transformers checkpoint: it has no config.json")


def _loaded(name: str, dtype: torch.dtype, wanted: str | None, trusted: bool) -> tuple[Any, str]:
    is_embedder = os.path.isdir(name) and sentences.is_embedder(name)
    name = sentences.transformer_folder(name)
    _require_checkpoint(name)
    with reading(name):
        adapter = adapters.find(name)
        base = adapter.base if adapter else name
        config = transformers.AutoConfig.from_pretrained(base, trust_remote_code=trusted)
    _fix_outputs(config)
    architecture = (config.architectures or [""])[0]
    if adapter:
        wanted = adapter.prepare(config, wanted)
    is_headless = tasks.own_task(architecture) == FEATURES and not tasks.is_encoder(config)
    if wanted is None and (is_embedder or sentences.is_embedder(sentences.home(name, base))):
        wanted = FEATURES
    elif wanted is None and is_headless:
        wanted = GENERATION  # its head is tied to its embedding, or else is reported as missing
    task = tasks.choose(config, architecture, wanted)
    head = tasks.HEADS[task]
    with reading(name):
        model, report = getattr(
            transformers, "AutoModel" + (head and f"For{head}")
        ).from_pretrained(
            base,
            config=config,
            dtype=dtype,
            trust_remote_code=trusted,
            attn_implementation="eager",  # a config could name a kernel to download and run
            output_loading_info=True,
        )
    missing = sorted(key for key in report["missing_keys"] if not (adapter and adapter.has(key)))
    if task == FEATURES and missing and all(key.startswith("pooler") for key in missing):
        model.pooler = None
    elif missing:
        raise ValueError(
            f"{name} lacks the weights {missing[:3]}, which would be random; export a checkpoint "
            f"that was trained for {task}, or pass another task"
        )
    if adapter:
        with reading(name):
            model = adapter.load_onto(model)
    return model, task


def _find_last_tokens_by_mask(model: Any) -> None:
    """With no padding token, a decoder's classifier takes one row at a time and reads its end.

    Any real token may end a text, so the padding is marked with -1, which only the head sees.
    """
    config = model.config.get_text_config()
    if getattr(config, "pad_token_id", None) in range(config.vocab_size):
        return
    config.pad_token_id = -1

    def mark(_: Any, args: Any, named: dict[str, Any]) -> Any:
        return args, named | {
            "input_ids": named["input_ids"].where(named["attention_mask"] != 0, -1)
        }

    def unmark(_: Any, args: Any, named: dict[str, Any]) -> Any:
        if args:
            return (args[0].clamp(min=0), *args[1:]), named
        return args, named | {"input_ids": named["input_ids"].clamp(min=0)}

    model.register_forward_pre_hook(mark, with_kwargs=True)
    model.base_model.register_forward_pre_hook(unmark, with_kwargs=True)


def model(given: object, dtype: torch.dtype, task: str | None, trusted: bool) -> tuple[Any, str]:
    """A model on the CPU, and its task. Its weights may be the caller's, so are not written to."""
    given = adapters.unwrapped(getattr(given, "_orig_mod", given))  # what torch.compile wraps
    if isinstance(given, transformers.PreTrainedModel):
        own, task = _copied(given, task)
    elif isinstance(given, str | os.PathLike):
        own, task = _loaded(os.path.expanduser(given), dtype, task, bool(trusted))
    elif any(kind.__module__.startswith("sentence_transformers.") for kind in type(given).__mro__):
        raise TypeError(
            f"name_or_model is a {type(given).__name__}; call its save(folder), and export that "
            "folder, which has its pooling too"
        )
    else:
        raise TypeError(
            f"name_or_model is a {type(given).__name__}; expected a transformers model or its "
            "name. Export other models with te_softmax.export_decoder or te_softmax.export"
        )
    adapters.merge(own, dtype)
    own.config._attn_implementation = "eager"
    if task == SEQUENCE_CLASSIFICATION and not tasks.is_encoder(own.config):
        _find_last_tokens_by_mask(own)
    for layer in own.modules():
        if hasattr(layer, "chunk_size_feed_forward"):
            layer.chunk_size_feed_forward = 0  # it changes no result, and a trace cannot follow it
    return cast(own, dtype).eval(), task
