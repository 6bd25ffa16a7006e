"""An encoder as a graph that takes padded batches and runs its layers on the real tokens alone."""

import contextlib
import dataclasses
import functools
import inspect
from pathlib import Path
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
from te_softmax._ops.interception import intercepted
from te_softmax._runtime.registry import Call
from te_softmax.folders import heads, proof
from te_softmax.folders.calls import RefusalError
from te_softmax.folders.trace import Trace
from te_softmax.folders.weights import InFloat32
from te_softmax.huggingface import attention, families
from te_softmax.huggingface.manifest import unnumbered_token
from te_softmax.huggingface.packing import Packing, needs_padding

_TOKENS = {0: "batch", 1: "tokens"}


def _token_types(model: Any) -> int:
    takes_them = "token_type_ids" in inspect.signature(model.forward).parameters
    return takes_them and (getattr(model.config, "type_vocab_size", 0) or 0)


def input_names(model: Any) -> list[str]:
    has_types = _token_types(model) > 1 or model.config.model_type == "bert"
    return ["input_ids", "attention_mask", *["token_type_ids"] * has_types]


def output_axes(model: Any, task: str) -> dict[str, dict[int, str]]:
    if task == FEATURES:
        pooled = {"pooler_output": {0: "batch"}} if getattr(model, "pooler", None) else {}
        return {"last_hidden_state": _TOKENS, **pooled}
    if task == QUESTION_ANSWERING:
        return {"start_logits": _TOKENS, "end_logits": _TOKENS}
    return {"logits": {0: "batch"} if task == SEQUENCE_CLASSIFICATION else _TOKENS}


def inputs_for(model: Any, manifest: Manifest, tokens: Tensor, real: Tensor) -> dict[str, Tensor]:
    """A decoder's classifier finds the last token by the padding's id."""
    if manifest.task == SEQUENCE_CLASSIFICATION and manifest.pad_token_id is not None:
        tokens = tokens.where(real, manifest.pad_token_id)
    inputs = {"input_ids": tokens, "attention_mask": real.long()}
    inputs["token_type_ids"] = tokens % max(_token_types(model), 1)
    return {name: inputs[name] for name in input_names(model)}


def _call(model: Any, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
    options: dict[str, Any] = {"return_dict": True}
    if "use_cache" in inspect.signature(model.base_model.forward).parameters:
        options["use_cache"] = False
    if _token_types(model) and "token_type_ids" not in inputs:
        # The model's default may be a lookup by position, which CUDA would not check.
        options["token_type_ids"] = torch.zeros_like(inputs["input_ids"])
    return dict(model(**inputs, **options))


def first_output(model: Any, task: str, ids: Tensor) -> Tensor:
    """For one text, with no padding."""
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    return _call(model, inputs)[next(iter(output_axes(model, task)))]


@torch.no_grad()
def _survey(model: Any, inputs: dict[str, Tensor]) -> tuple[list[torch.nn.Module], list[Call]]:
    """The attention calls, and the layers: the outermost members of a list that make such calls."""
    running: list[torch.nn.Module] = []
    layers: dict[int, torch.nn.Module] = {}
    calls: list[Call] = []
    turn = 0

    def enter(layer: torch.nn.Module, _: Any) -> None:
        nonlocal turn
        turn += not running
        running.append(layer)

    def leave(*_: Any) -> None:
        running.pop()

    def answer(call: Call) -> Tensor:
        rows = inputs["input_ids"].shape
        if not running or any((call[n].shape[0], call[n].shape[2]) != rows for n in "qk"):
            raise RefusalError("its attention is not that of a stack of layers over its tokens")
        layers[turn] = running[0]
        calls.append(call)
        return call["v"].repeat_interleave(call["q"].shape[1] // call["v"].shape[1], 1)

    lists = (part for part in model.modules() if isinstance(part, torch.nn.ModuleList))
    with contextlib.ExitStack() as hooks, intercepted(answer):
        for layer in {layer for members in lists for layer in members}:
            hooks.enter_context(layer.register_forward_pre_hook(enter))
            hooks.enter_context(layer.register_forward_hook(leave))
        _call(model, inputs)
    if not calls:
        raise RefusalError(
            "it makes no attention call that te_softmax sees: it has no attention, or attention "
            "code of its own"
        )
    return list(layers.values()), calls


def _padding(calls: list[Call], pools: bool) -> str:
    """Dropping the padding brings tokens nearer to each other, which a window would notice."""
    packed = [call for call in calls if not needs_padding(call)]
    near = [c for c in packed if c["window_left"] >= 0 or c["alibi_slopes"] is not None]
    if pools and any(call["window_right"] != 0 for call in near):
        return "right"
    return "ends" if near else "anywhere"


class _Unpadded(torch.nn.Module):
    def __init__(self, model: Any, task: str) -> None:
        super().__init__()
        self.model, self.inputs, self.outputs = model, input_names(model), output_axes(model, task)
        self.pools = task == SEQUENCE_CLASSIFICATION or "pooler_output" in self.outputs
        self.layers: list[torch.nn.Module] = []

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        inputs = dict(zip(self.inputs, tensors, strict=True))
        real = inputs["attention_mask"] != 0
        packing = Packing(real, self.pools)
        with packing.around(self.layers):
            results = _call(self.model, inputs)
        hidden = results["last_hidden_state"] if "last_hidden_state" in self.outputs else None
        if hidden is not None and (self.pools or hidden is not packing.padded):
            results["last_hidden_state"] = torch.where(real[..., None], hidden.float(), 0.0)
        return tuple(results[name].float() for name in self.outputs)


@torch.no_grad()
def _require_packable(module: _Unpadded, inputs: dict[str, Tensor]) -> None:
    try:
        module(*inputs.values())
    except (IndexError, RuntimeError, ValueError) as error:
        raise RefusalError(
            f"its layers do not run on a batch's tokens in one row ({error!s:.200})"
        ) from error


def prepare(model: Any, manifest: Manifest) -> tuple[Trace, Manifest]:
    """Changes the model. The manifest that it returns has the layers as attention saw them."""
    attention.register()
    model.config._attn_implementation = attention.NAME
    families.prepare(model)
    module = _Unpadded(model, manifest.task)
    inputs = {name: torch.full((3, 2), int(name == "attention_mask")) for name in module.inputs}
    module.layers, calls = _survey(model, inputs)
    _require_packable(module, inputs)
    heads.keep_untransposed(model)
    _, kv_heads, _, head_size = calls[0]["k"].shape
    padding = _padding(calls, module.pools)
    manifest = dataclasses.replace(
        manifest, layers=len(calls), kv_heads=kv_heads, head_size=head_size, padding=padding
    )
    counts = {"input_ids": manifest.vocab_size}
    if "token_type_ids" in inputs:
        counts["token_type_ids"] = model.config.type_vocab_size
    checks = functools.partial(
        check_encoder,
        counts=counts,
        max_positions=manifest.max_positions,
        unnumbered=unnumbered_token(model),
        padding=padding,
    )
    axes = dict.fromkeys(inputs, _TOKENS) | module.outputs
    return Trace(module, inputs, list(module.outputs), axes, checks), manifest


def trace(model: Any, manifest: Manifest) -> Trace:
    return prepare(model, manifest)[0]


class EncoderProof:
    """One batch, whose rows have no padding, and padding on the right, the left and between."""

    @torch.no_grad()
    def __init__(self, model: Any, manifest: Manifest) -> None:
        place = torch.arange(min(23, manifest.max_positions))
        half = len(place) // 2
        self._real = torch.stack([place >= 0, place <= half, place >= half, place % 3 != 1])
        random = torch.Generator().manual_seed(0)
        tokens = torch.randint(manifest.vocab_size, self._real.shape, generator=random)
        if manifest.pad_token_id is not None:
            tokens[tokens == manifest.pad_token_id] = (
                manifest.pad_token_id + 1
            ) % manifest.vocab_size
        self._inputs = inputs_for(model, manifest, tokens, self._real)
        self._axes = output_axes(model, manifest.task)
        with InFloat32():
            results = _call(model, self._inputs)
        if lacking := self._axes.keys() - results.keys():
            raise RefusalError(f"it has no output {min(lacking)!r}")
        self._wanted = {name: results[name] for name in self._axes}

    def check(self, folder: Path, manifest: Manifest) -> None:
        rows = slice({"right": 2, "ends": 3}.get(manifest.padding, 4))
        results = proof.run_with(folder)({k: t[rows].numpy() for k, t in self._inputs.items()})
        for name, axes in self._axes.items():
            kept = self._real[rows].numpy() if len(axes) > 1 else slice(None)
            wanted = self._wanted[name][rows][kept]
            proof.require_match(f"the values of {name}", results[name][kept], wanted, manifest)
