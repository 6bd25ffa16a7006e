"""`export_decoder`: a language model in plain PyTorch, as a folder."""

import inspect
import warnings
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from onnx_ops.artifact.manifest import Manifest
from onnx_ops.artifact.staging import require_folder
from onnx_ops.generation.checks import whole
from te_softmax.folders import calls, decoder, proof, quality, survey, weights, writing
from te_softmax.folders import tokenizer as tokenizers

_NOT_POSITIONS = {"targets", "target", "labels", "y", "mask", "attention_mask"}


def _arguments(model: torch.nn.Module, ids: Any, positions: Any) -> inspect.BoundArguments:
    """The positions go by name if there is one, since a mask or the targets may come second."""
    signature = inspect.signature(model.forward)
    named = signature.parameters.get("position_ids")
    if named is None or named.kind == named.POSITIONAL_ONLY:
        return signature.bind(ids, positions)
    return signature.bind(ids, position_ids=positions)


class _Logits(torch.nn.Module):
    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, input_ids: Tensor, position_ids: Tensor) -> Tensor:
        call = _arguments(self.model, input_ids, position_ids)
        result = self.model(*call.args, **call.kwargs)
        logits = result[0] if isinstance(result, tuple) else getattr(result, "logits", result)
        if not isinstance(logits, Tensor):
            raise calls.RefusalError(f"it returns a {type(result).__name__}; expected logits")
        return logits


def _require_signature(model: object) -> None:
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model is a {type(model).__name__}; expected a torch.nn.Module")
    if any(kind.__name__ == "PreTrainedModel" for kind in type(model).__mro__):
        raise TypeError(f"{type(model).__name__} is a transformers model; use export_pretrained")
    try:
        takes_positions = not _NOT_POSITIONS & _arguments(model, None, None).arguments.keys()
    except TypeError:
        takes_positions = False
    if not takes_positions:
        raise TypeError(
            f"{type(model).__name__}.forward must take input_ids and position_ids, since a step "
            "of generation does not start at position 0; use them in place of torch.arange"
        )


def export(
    given: torch.nn.Module,
    out_dir: Path,
    max_positions: int,
    tokenizer: Any,
    eos_token_ids: Iterable[int],
    dtype: torch.dtype,
    quantised: dict[str, Any],
    progress: Callable[[str], None],
) -> None:
    given = getattr(given, "_orig_mod", given)  # what torch.compile wraps
    _require_signature(given)
    max_positions = whole("max_positions", max_positions, 2)
    listed = eos_token_ids if isinstance(eos_token_ids, Iterable) else [eos_token_ids]
    ends = [whole("a token in eos_token_ids", token, 0) for token in listed]
    require_folder(out_dir)
    tokenizer = None if tokenizer is None else tokenizers.load(tokenizer, "", False)
    model = _Logits(weights.cast(weights.sharing_copy(given), dtype)).eval()

    advice = "te_softmax.export writes it without a cache"
    with writing.explained(type(given).__name__, advice):
        progress("Running the model")
        survey.require_any_token(model, max_positions)
        found = survey.survey(model, max_positions, calls.allowed_by, at_full_length=True)
        if outside := [token for token in ends if token >= found.vocabulary]:
            raise ValueError(
                f"eos_token_ids has {outside[0]}, and the model has {found.vocabulary} tokens"
            )
        manifest = Manifest(
            model_type=type(given).__name__,
            dtype=str(dtype).removeprefix("torch."),
            max_positions=max_positions,
            bos_token_id=getattr(tokenizer, "bos_token_id", None),
            eos_token_ids=ends,
            has_tokenizer=tokenizer is not None,
            generation_config={},
            **quantised,
            **decoder.manifest_fields(found),
            **tokenizers.settings(tokenizer, max_positions),
        )
        check = proof.DecoderProof(model, found.vocabulary, max_positions).check
        tokenizer, sample = tokenizers.plain(tokenizer), None
        if manifest.is_quantised:
            sample = quality.Sample(quality.of_decoder(model), manifest, tokenizer)
        if tokenizer and (words := tokenizer.get_vocab_size(False)) > found.vocabulary:
            warnings.warn(
                f"the tokenizer has {words} tokens and the model only {found.vocabulary}, so it "
                "is likely another model's",
                stacklevel=3,
            )
        checks = writing.Checks(check, sample)
        with writing.folder(out_dir, manifest, tokenizer, checks, progress) as path:
            decoder.trace(model, found, manifest).write(path)
            del model
