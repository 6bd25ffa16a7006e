"""Compares an exported folder to its source model."""

import functools
import inspect
import itertools
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor

import onnx_ops
from onnx_ops.artifact.manifest import GENERATION, MODEL_FILE, Manifest, Quality
from onnx_ops.generation.checks import whole
from onnx_ops.runtime import devices
from onnx_ops.runtime.sessions import usual_options
from te_softmax._ops.plain import in_8_bits
from te_softmax.exporting.verification import (
    PATHS,
    TOLERANCES,
    Report,
    Row,
    compare,
    largest_error,
    largest_value,
)
from te_softmax.folders import quality
from te_softmax.folders.weights import InFloat32
from te_softmax.huggingface import decoder, encoder, loading
from te_softmax.huggingface import manifest as described
from te_softmax.huggingface.cases import GENERATED, PLAIN, Case, cases_for, is_allowed

# The error allowed with an 8-bit cache, as a share of the largest logit. The least difference tips
# some keys to another step, and those then tip many more.
_EIGHT_BITS = 2**-5
# How many times the plain case's error quantised weights may cause in another. Real models reach 4.
_MOVES = 10

Outputs = Mapping[str, Tensor]


class _RoundingCache(transformers.DynamicCache):  # type: ignore[misc]
    """Keeps keys and values as 8-bit pages do. That alone can move a real model's logits far."""

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> Any:
        keys, values = (torch.mul(*in_8_bits(t.float())).to(t.dtype) for t in (keys, values))
        return super().update(keys, values, *args, **kwargs)


def _penalised(model: Any, case: Case, logits: Tensor) -> Tensor:
    penalty = float(model.generation_config.repetition_penalty or 1)
    penalise: Any = transformers.RepetitionPenaltyLogitsProcessor(penalty)
    for row, (tokens, real) in enumerate(zip(case.tokens, case.real, strict=True)):
        for step, end in enumerate(case.ends):
            seen = tokens[None, :end][:, real[:end]]
            logits[row, step] = penalise(seen, logits[row, step, None])[0]
    return logits


def _generate(generator: onnx_ops.Generator, case: Case) -> dict[str, Tensor]:
    """Has every prompt go on with the case's last token, and keeps the logits on the way."""
    seen: list[np.ndarray] = []

    def force(_: list[int], logits: np.ndarray) -> np.ndarray:
        seen.append(logits)
        return np.arange(len(logits)) == int(case.tokens[0, -1])

    end, rows = case.ends[0], zip(case.tokens, case.real, strict=True)
    prompts = [tokens[:end][real[:end]].tolist() for tokens, real in rows]
    tokens = generator.stream(prompts, max_new_tokens=len(case.ends), logits_processor=force)
    order = np.argsort([token.index for token in tokens], kind="stable")
    return {"logits": torch.from_numpy(np.stack(seen)[order])}


@torch.no_grad()
def _source_outputs(model: Any, manifest: Manifest, case: Case) -> dict[str, Tensor]:
    # Eager attention stores every score, which takes tens of gigabytes. SDPA ignores a softcap.
    has_cap = getattr(model.config.get_text_config(), "attn_logit_softcapping", None)
    takes_sdpa = case.tokens.shape[1] > 2048 and model._supports_sdpa and not has_cap
    model.config._attn_implementation = "sdpa" if takes_sdpa else "eager"
    if manifest.task == GENERATION:
        last = torch.tensor(case.ends) - 1
        inputs = {"attention_mask": case.real.long(), "use_cache": False}
        if manifest.cache_dtype and case.name == GENERATED:
            inputs |= {"past_key_values": _RoundingCache(), "use_cache": True}
        if decoder.Logits(model).takes_positions:
            inputs["position_ids"] = (case.real.cumsum(1) - 1).clamp(min=0)
        if "logits_to_keep" in inspect.signature(model.forward).parameters:
            logits = model(case.tokens, **inputs, logits_to_keep=last).logits
        else:
            logits = model(case.tokens, **inputs).logits[:, last]
        if case.name == GENERATED:
            logits = _penalised(model, case, logits.float())
        return {"logits": logits[case.real[:, last]].float()}
    results = model(**encoder.inputs_for(model, manifest, case.tokens, case.real), return_dict=True)
    return {
        name: (results[name][case.real] if len(axes) > 1 else results[name]).float()
        for name, axes in encoder.output_axes(model, manifest.task).items()
    }


class Check:
    """The cases and the source model's results, which outlive the model."""

    def __init__(self, model: Any, manifest: Manifest, longest: int | None) -> None:
        self._manifest, self._cases = manifest, cases_for(manifest, longest)
        self._inputs = {
            case.name: encoder.inputs_for(model, manifest, case.tokens, case.real)
            for case in self._cases
        }
        self._standard: dict[str, Outputs] = {}  # by case
        self._moved: dict[str, float] = {}  # by output: the largest error in the plain case
        self._axes = encoder.output_axes(model, manifest.task)
        self._wanted = narrow = [_source_outputs(model, manifest, case) for case in self._cases]
        if manifest.dtype != "float32":
            with InFloat32():
                self._wanted = [_source_outputs(model, manifest, case) for case in self._cases]
        if not all(
            t.isfinite().all() for outputs in (*narrow, *self._wanted) for t in outputs.values()
        ):
            raise ValueError(
                f"in {manifest.dtype} the source model's own results are not finite; if that is "
                "float16, export it as float32 or bfloat16"
            )
        # In half precision, the source's own rounding says how much is too much.
        self._allowed, self._allowed_in_8_bits = {}, {}
        pairs = list(zip(narrow, self._wanted, strict=True))
        if manifest.cache_dtype:
            pairs.pop()  # the case of generation, whose error is that of its tipped keys
        for name in narrow[0]:
            rounding = max(largest_error(own[name], wanted[name]) for own, wanted in pairs)
            largest = max(largest_value(wanted[name]) for wanted in self._wanted)
            self._allowed[name] = 3 * rounding + TOLERANCES[torch.float32] * largest
            self._allowed_in_8_bits[name] = 3 * rounding + _EIGHT_BITS * largest

    def run(self, folder: Path, device: object, progress: Callable[[str], None]) -> Report:
        rows, manifest = [], Manifest.read(folder)
        for path, fused in PATHS.items():
            run = self._open(folder, device, fused)
            for case, wanted in zip(self._cases, self._wanted, strict=True):
                if not is_allowed(case, manifest.padding):
                    continue
                if case.name == GENERATED:  # the last; the weights are held once at a time
                    del run
                    run = self._open(folder, device, fused)
                progress(f"Checking the {path} graph: {case.name}")
                rows += self._compare(case, path, functools.partial(run, case), wanted)
            del run
        order = [case.name for case in self._cases]
        return Report(sorted(rows, key=lambda row: order.index(row.case)))

    def _compare(
        self, case: Case, path: str, run: Callable[[], Outputs], wanted: Outputs
    ) -> list[Row]:
        """If quantised, the standard path is held to the source, and the fused path to that."""
        rounds_keys = bool(self._manifest.cache_dtype) and case.name == GENERATED
        allowed = self._allowed_in_8_bits if rounds_keys else self._allowed
        if not (self._manifest.weights or rounds_keys):
            return compare(case.name, path, run, wanted, allowed)
        if PATHS[path]:
            return compare(case.name, path, run, self._standard[case.name], allowed)
        self._standard[case.name] = found = run()
        if case.name == PLAIN:
            self._moved = {name: largest_error(found[name], wanted[name]) for name in wanted}
            return []
        allowed = {name: n + _MOVES * self._moved.get(name, 0) for name, n in allowed.items()}
        return compare(case.name, path, lambda: found, wanted, allowed)

    def _open(self, folder: Path, device: object, fused: bool) -> Callable[[Case], Outputs]:
        settings: dict[str, Any] = {"device": device, "fused": fused}
        if self._manifest.weights:  # ONNX Runtime's quantised kernels would round their inputs too
            settings["options"] = options = usual_options()
            options.add_session_config_entry("session.disable_quant_qdq", "1")
        if self._manifest.task == GENERATION:
            return functools.partial(self._decode, onnx_ops.Generator(folder, **settings))
        return functools.partial(self._encode, onnx_ops.session(folder / MODEL_FILE, **settings))

    @staticmethod
    def _decode(generator: onnx_ops.Generator, case: Case) -> dict[str, Tensor]:
        if case.name == GENERATED:
            return _generate(generator, case)
        size, width = case.tokens.shape
        batch = generator.new_batch(size, width + 5)
        batch.reset(case.real.numpy())
        logits = []
        for begin, end in itertools.pairwise([0, *case.ends]):
            batch.extend(case.tokens[:, begin:end].numpy())
            logits.append(batch.logits().copy())
        real = case.real[:, torch.tensor(case.ends) - 1]
        return {"logits": torch.from_numpy(np.stack(logits, 1))[real]}

    def _encode(self, session: Any, case: Case) -> dict[str, Tensor]:
        inputs = self._inputs[case.name]
        feeds = {argument.name: inputs[argument.name].numpy() for argument in session.get_inputs()}
        results = map(torch.from_numpy, session.run(list(self._axes), feeds))
        return {
            name: t[case.real] if len(axes) > 1 else t
            for (name, axes), t in zip(self._axes.items(), results, strict=True)
        }


def sample_of(model: Any, manifest: Manifest, tokenizer: Any) -> quality.Sample:
    if manifest.task == GENERATION:
        return quality.Sample(quality.of_decoder(decoder.Logits(model)), manifest, tokenizer)
    source = functools.partial(encoder.first_output, model, manifest.task)
    return quality.Sample(source, manifest, tokenizer)


def _with_quality(report: Report, found: Quality, recorded: Quality | None) -> Report:
    """Far more than the export measured means another source, or damaged weights."""
    allowed = min(2 * (recorded or found).distance + 1e-3, found.useless_distance)
    row = Row(found.text, "quality", "source", found.distance, allowed)
    return Report([*report.rows, row], quality=found)


def can_run(manifest: Manifest, device: object) -> bool:
    return manifest.dtype != "bfloat16" or devices.choose_device(device).kind == "cuda"


def quick_check(model: Any, manifest: Manifest) -> Check | None:
    if can_run(manifest, None):
        return Check(model, manifest, None)
    warnings.warn("the export is not verified, since bfloat16 runs only on CUDA", stacklevel=4)
    return None


def verify_folder(
    folder: Path,
    source: object,
    device: object,
    longest: int,
    trust_remote_code: bool,
    progress: Callable[[str], None],
) -> Report:
    saved, longest = Manifest.read(folder), whole("max_length", longest, 1)
    if not can_run(saved, device):
        raise ValueError(f"{folder} is bfloat16, which ONNX Runtime runs only on CUDA")
    if (source := saved.source if source is None else source) is None:
        raise ValueError(f"{folder} does not record its source model; name it with --source")
    progress("Running the source model")
    model, _ = loading.model(source, loading.dtype(saved.dtype), saved.task, trust_remote_code)
    found = described.describe(model, saved.task, loading.dtype(saved.dtype), None, None)
    is_same = found.model_type == saved.model_type and found.vocab_size >= saved.vocab_size
    if is_same:
        check, sample = Check(model, saved, longest), None
        if saved.is_quantised:
            tokenizer = onnx_ops.load_tokenizer(folder) if saved.has_tokenizer else None
            sample = sample_of(model, saved, tokenizer)
        _, found = (decoder if saved.task == GENERATION else encoder).prepare(model, found)
    if not is_same or (found.layers, found.vocab_size) != (saved.layers, saved.vocab_size):
        raise ValueError(
            f"{folder} holds a {saved.model_type!r} of {saved.layers} layers and "
            f"{saved.vocab_size} tokens, and the source does not"
        )
    del model, _
    report = check.run(folder, device, progress)
    if sample is None:
        return report
    progress("Measuring what quantising has changed")
    return _with_quality(report, sample.measure(folder, device), saved.quality)
