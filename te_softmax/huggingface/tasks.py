"""Which task a checkpoint is exported for, or why its config alone rules it out."""

import re
from typing import Any

from transformers.models.auto import modeling_auto

from onnx_ops.artifact import manifest
from onnx_ops.artifact.manifest import FEATURES, GENERATION

# The end of a transformers class's name, after "For".
HEADS = {
    GENERATION: "CausalLM",
    FEATURES: "",
    manifest.SEQUENCE_CLASSIFICATION: "SequenceClassification",
    manifest.TOKEN_CLASSIFICATION: "TokenClassification",
    manifest.QUESTION_ANSWERING: "QuestionAnswering",
    manifest.MASKED_LM: "MaskedLM",
}
_OTHER_NAMES = {"ConditionalGeneration": "CausalLM", "LMHeadModel": "CausalLM", "PreTraining": ""}
_EXPERTS = ("num_local_experts", "num_experts", "n_routed_experts", "moe_num_experts")
_ATTENTION_LAYERS = {"full_attention", "sliding_attention", "chunked_attention", "attention", "mlp"}
ADVICE = (
    "To export it without a cache or a folder, load it with attn_implementation='te_softmax' and "
    "call te_softmax.export"
)


def rope_types(config: Any) -> set[str]:
    """A model may have one for each kind of layer."""
    rope = getattr(config, "rope_parameters", None) or {}
    each = [part for part in rope.values() if isinstance(part, dict)] or [rope]
    return {part.get("rope_type", "default") for part in each}


def _obstacle(config: Any, task: str) -> str | None:
    text = config.get_text_config()
    if any(getattr(config, name, False) for name in ("is_encoder_decoder", "add_cross_attention")):
        return "it has cross-attention, as encoder-decoders do, and a folder has no inputs for that"
    counts = (getattr(getattr(text, "ffn_config", text), name, None) for name in _EXPERTS)
    if any(count not in (None, 0, 1) for count in counts) and getattr(text, "is_moe", True):
        return "it routes tokens to experts, which a folder cannot do yet"
    if others := set(getattr(text, "layer_types", None) or ()) - _ATTENTION_LAYERS:
        return (
            f"it is a hybrid, with layers of the kind {min(others)!r}, and a folder caches only "
            "keys and values"
        )
    if any(hasattr(text, name) for name in ("state_size", "mamba_d_state", "ssm_state_size")):
        return "it has state-space layers, and a folder caches only keys and values"
    for rope in rope_types(text):
        if "dynamic" in rope or (rope == "longrope" and task != GENERATION):
            return f"its {rope!r} rotary frequencies change with the length, and a graph's do not"
    if config.model_type == "falcon" and config.alibi:
        return "it rounds its ALiBi bias to bfloat16, which our kernels do not imitate"
    if task == GENERATION and not getattr(text, "is_causal", True):
        return "it is a decoder set up to look ahead"
    if task != GENERATION and is_encoder(config) and getattr(config, "is_decoder", False):
        return "it is an encoder set up as a decoder"
    if str(getattr(config, "position_embedding_type", "")).startswith("relative"):
        return "its relative positions would change when the padding is dropped"
    return None


def is_encoder(config: Any) -> bool:
    return (
        config.model_type in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES
        or config.model_type not in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    )


def own_task(architecture: str) -> str | None:
    """Of a class of this name. None if its head is none of ours."""
    head = "LMHeadModel" if architecture.endswith("LMHeadModel") else ""
    if found := re.search(r"For([A-Z]\w+)$", architecture):
        head = found[1]
    head = _OTHER_NAMES.get(head, head)
    return next((task for task, name in HEADS.items() if name == head), None)


def choose(config: Any, architecture: str, wanted: str | None) -> str:
    """Raises if the config shows that no folder would mean what the model does."""
    if wanted is not None and wanted not in HEADS:
        raise ValueError(f"task is {wanted!r}; expected one of {', '.join(HEADS)}")
    task = wanted or own_task(architecture)
    if getattr(config, "quantization_config", None):
        raise ValueError(
            f"cannot export a {config.model_type!r} model: its weights are quantised. Export the "
            "checkpoint that it was made from, with weights='int8' or 'int4' to keep it small"
        )
    if obstacle := _obstacle(config, task or FEATURES):
        raise ValueError(f"cannot export a {config.model_type!r} model: {obstacle}. {ADVICE}")
    generates = not is_encoder(config) or getattr(config, "is_decoder", False)
    generates = generates or own_task(architecture) == GENERATION
    possible = [name for name in HEADS if generates or name != GENERATION]
    if task is None:
        raise ValueError(
            f"cannot export the head of {architecture}; pass a task: {', '.join(possible)}"
        )
    if task not in possible and not hasattr(config, "auto_map"):
        raise ValueError(
            f"a {config.model_type!r} model cannot do {task!r}, only {', '.join(possible)}"
        )
    return task
