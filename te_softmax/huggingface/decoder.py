"""Exports a causal language model as one graph for both the prompt and each later token."""

import copy
import os
import warnings
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

from onnx_ops.folder import MANIFEST_FILE, MODEL_FILE, TOKENIZER_FILE, Manifest
from te_softmax.exporting import export, staged_folder
from te_softmax.huggingface import attention, loading

_OPSET = 20  # the first with Gelu
_TANH_GELUS = ("gelu_new", "gelu_fast", "gelu_pytorch_tanh")


class _Logits(torch.autograd.Function):
    """`hidden @ weight.T` as one Gemm, so that a weight tied to the embedding is stored once."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor) -> Tensor:
        return hidden @ weight.T

    @staticmethod
    def symbolic(g: Any, hidden: Any, weight: Any) -> Any:
        return g.op("Gemm", hidden, weight, transB_i=1)


class _Step(torch.nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(
        self,
        input_ids: Tensor,
        position_ids: Tensor,
        attention_mask: Tensor,
        lengths: Tensor,
        *caches: Tensor,
    ) -> tuple[Tensor, ...]:
        token = attention.CACHES.set(attention.Caches(caches, lengths))
        try:
            # transformers hands a mask of four axes to the attention untouched.
            mask = attention_mask[:, None, None, :]
            outputs = self.model.base_model(
                input_ids, position_ids=position_ids, attention_mask=mask, use_cache=False
            )
        finally:
            attention.CACHES.reset(token)
        logits = _Logits.apply(outputs[0][:, -1], self.model.get_output_embeddings().weight)
        return logits.float(), *caches


def _as_linear(layer: Any) -> torch.nn.Linear:
    """transformers' Conv1D exports with a Reshape on each side."""
    linear = torch.nn.Linear(layer.nx, layer.nf, device="meta")
    linear.weight, linear.bias = torch.nn.Parameter(layer.weight.T), layer.bias
    return linear


def _prepare(model: Any) -> None:
    attention.register()
    model.set_attn_implementation(attention.CACHED_NAME)
    for name, module in list(model.named_modules()):
        if isinstance(module, transformers.pytorch_utils.Conv1D):
            model.set_submodule(name, _as_linear(module))
    if model.config.activation_function in _TANH_GELUS:
        for block in model.base_model.h:  # one node in place of eight
            block.mlp.act = torch.nn.GELU(approximate="tanh")


def _manifest(model: Any, dtype: torch.dtype, has_tokenizer: bool) -> Manifest:
    config, generation = model.config, model.generation_config
    eos = generation.eos_token_id
    return Manifest(
        model_type=config.model_type,
        dtype=str(dtype).removeprefix("torch."),
        layers=config.num_hidden_layers,
        kv_heads=config.num_attention_heads,
        head_size=config.hidden_size // config.num_attention_heads,
        max_positions=config.max_position_embeddings,
        vocab_size=model.get_output_embeddings().weight.shape[0],
        bos_token_id=generation.bos_token_id,
        eos_token_ids=[] if eos is None else [eos] if isinstance(eos, int) else list(eos),
        has_tokenizer=has_tokenizer,
    )


def _export_graph(model: Any, manifest: Manifest, dtype: torch.dtype, path: Path) -> None:
    batch, tokens, capacity = 2, 2, 5
    pasts, presents = manifest.cache_names("past"), manifest.cache_names("present")
    inputs = {
        "input_ids": torch.zeros(batch, tokens, dtype=torch.int64),
        "position_ids": torch.zeros(batch, tokens, dtype=torch.int64),
        "attention_mask": torch.ones(batch, capacity, dtype=torch.bool),
        "lengths": torch.zeros(batch, dtype=torch.int64),
    }
    inputs |= {
        name: torch.zeros(batch, manifest.kv_heads, capacity, manifest.head_size, dtype=dtype)
        for name in pasts
    }
    axes = {
        "input_ids": {0: "batch", 1: "tokens"},
        "position_ids": {0: "batch", 1: "tokens"},
        "attention_mask": {0: "batch", 1: "capacity"},
        "lengths": {0: "batch"},
        "logits": {0: "batch"},
    }
    axes |= {name: {0: "batch", 2: "capacity"} for name in pasts + presents}
    with torch.no_grad(), warnings.catch_warnings():
        warnings.simplefilter("ignore", torch.jit.TracerWarning)
        warnings.simplefilter("ignore", DeprecationWarning)
        warnings.simplefilter("ignore", FutureWarning)
        # The TorchScript exporter is some ten times as fast as the other.
        export(
            _Step(model).eval(),
            tuple(inputs.values()),
            path,
            dynamo=False,
            opset_version=_OPSET,
            input_names=list(inputs),
            output_names=["logits", *presents],
            dynamic_axes=axes,
        )


def export_folder(
    name_or_model: str | os.PathLike[str] | torch.nn.Module,
    out_dir: Path,
    dtype_or_name: torch.dtype | str | None,
    tokenizer: Any,
    trust_remote_code: bool,
) -> Path:
    dtype = loading.dtype(dtype_or_name)
    if out_dir.exists() and not out_dir.is_dir():
        raise NotADirectoryError(f"{out_dir} is a file; give the folder to export into")
    model: Any
    if isinstance(name_or_model, transformers.PreTrainedModel):
        loading.check_supported(name_or_model.config)
        if name_or_model.get_output_embeddings() is None:
            raise ValueError(
                f"{type(name_or_model).__name__} has no language-model head; load it with "
                "AutoModelForCausalLM"
            )
        model = copy.deepcopy(name_or_model).to("cpu", dtype)  # type: ignore[arg-type]
    elif isinstance(name_or_model, str | os.PathLike):
        model = loading.model(os.fspath(name_or_model), dtype, trust_remote_code)
    else:
        raise TypeError(
            f"name_or_model is a {type(name_or_model).__name__}; expected a transformers model "
            "or its "
            "name. Export other models with te_softmax.export"
        )
    tokenizer = loading.tokenizer(tokenizer, model.name_or_path, trust_remote_code)
    manifest = _manifest(model, dtype, tokenizer is not None)
    _prepare(model)

    out_dir.mkdir(parents=True, exist_ok=True)
    with staged_folder(out_dir, last=MANIFEST_FILE) as staging:
        _export_graph(model, manifest, dtype, staging / MODEL_FILE)
        if tokenizer is not None:
            tokenizer.save(str(staging / TOKENIZER_FILE))
        manifest.write(staging)
    return out_dir
