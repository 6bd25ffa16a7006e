"""What a checkpoint's `generation_config` asks for: the part that is applied, and the rest."""

import warnings
from collections.abc import Mapping
from typing import Any

from onnx_ops.artifact.manifest import Manifest

# transformers' values when sampling, for a checkpoint that gives none.
_SAMPLING = {"temperature": 1.0, "top_k": 50, "top_p": 1.0, "min_p": 0.0}
_APPLIED = {*_SAMPLING, "do_sample", "repetition_penalty"}
# The manifest has these already, a call's `max_new_tokens` replaces them, or they change no token.
_IRRELEVANT = {
    *("bos_token_id", "eos_token_id", "pad_token_id", "decoder_start_token_id"),
    *("max_length", "max_new_tokens", "transformers_version", "return_dict_in_generate"),
    *("use_cache", "cache_implementation", "cache_config", "max_cache_len", "prefill_chunk_size"),
    *("compile_config", "disable_compile", "continuous_batching_config", "low_memory"),
    *("length_penalty", "early_stopping", "diversity_penalty", "renormalize_logits"),
}
_IRRELEVANT_STARTS = ("_", "output_", "assistant_", "num_assistant_", "target_lookbehind")
# The value that switches a field off, where that is not 0, false or empty.
_OFF = dict.fromkeys(
    (
        *("num_beams", "num_beam_groups", "num_return_sequences", "typical_p", "guidance_scale"),
        "encoder_repetition_penalty",
    ),
    1,
)


def relevant(config: Mapping[str, Any]) -> dict[str, Any]:
    """The fields that change the output, which the manifest keeps."""
    return {
        name: value
        for name, value in config.items()
        if value is not None
        and name not in _IRRELEVANT
        and not name.startswith(_IRRELEVANT_STARTS)
        and (name in _APPLIED or _is_on(name, value))
    }


def _is_on(name: str, value: object) -> bool:
    if name in _OFF:
        return value != _OFF[name]
    return bool(value) or (name.endswith("_token_id") and value == 0)


def warn_of_the_rest(manifest: Manifest) -> None:
    config = manifest.generation_config or {}
    if rest := [f"{name}={config[name]!r:.60}" for name in config if name not in _APPLIED]:
        warnings.warn(
            f"the checkpoint's generation_config has {', '.join(rest)}, which a Generator does not "
            "apply, so its tokens may differ from transformers'. See stop and logits_processor",
            stacklevel=3,
        )


def repetition_penalty(manifest: Manifest) -> float:
    return (manifest.generation_config or {}).get("repetition_penalty", 1.0)


def sampling(manifest: Manifest) -> dict[str, Any]:
    """As transformers samples with `do_sample=True`."""
    if manifest.generation_config is None:
        raise ValueError(
            "this folder does not record its checkpoint's sampling settings; export it again"
        )
    settings = {name: manifest.generation_config.get(name, off) for name, off in _SAMPLING.items()}
    return settings | {"top_k": settings["top_k"] or None}
