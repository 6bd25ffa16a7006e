"""The families that must export, as tiny models with their special features switched on."""

import transformers

from support import model_types

LONGROPE = {"original": 40, "short": [1.0 + n / 8 for n in range(6)], "long": [*range(2, 8)]}
_MIXED = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 6}
_PHI_3 = {"max_position_embeddings": 160, "original_max_position_embeddings": LONGROPE["original"]}
_PHI_3["rope_parameters"] = {
    "rope_type": "longrope",
    "rope_theta": 100.0,
    "partial_rotary_factor": 0.75,
    "short_factor": LONGROPE["short"],
    "long_factor": [float(factor) for factor in LONGROPE["long"]],
    "original_max_position_embeddings": LONGROPE["original"],
}
_DECODERS = {
    "qwen3": _MIXED | {"use_sliding_window": True, "attention_bias": True},
    "gemma": {},
    "gemma2": _MIXED | {"attn_logit_softcapping": 0.5, "final_logit_softcapping": 2.0},
    "gemma3_text": _MIXED | {"query_pre_attn_scalar": 9},
    "phi": {"qk_layernorm": True},
    "phi3 longrope": _PHI_3 | {"sliding_window": 50},
    "gpt_neox": {},
    "gptj": {},
    "gpt_bigcode": {"multi_query": True},
    "opt": {"word_embed_proj_dim": 32, "do_layer_norm_before": False},
    "falcon": {},
    "falcon grouped": {"new_decoder_architecture": True, "num_kv_heads": 2},
    "bloom": {"hidden_size": 48, "n_head": 6},
    "olmo2": {},
    "granite": {"logits_scaling": 4.0, "attention_multiplier": 0.1, "residual_multiplier": 0.5},
    "granite_swa": _MIXED,  # which has sinks
    "smollm3": {"no_rope_layers": [1, 0]},
    "starcoder2": {"sliding_window": 6},
    "stablelm": {"qk_layernorm": True, "use_parallel_residual": True},
    "cohere": {"use_qk_norm": True, "logit_scale": 0.5},
}
_ENCODERS = {
    "modernbert": {"layer_types": ["full_attention", "sliding_attention"]},
    "xlm-roberta": {},
    "mpnet": {},
    "albert": {"embedding_size": 32},
    "electra": {"embedding_size": 32},
}
DECODERS, ENCODERS = list(_DECODERS), list(_ENCODERS)


def family(name, **changes):
    """Two layers, with eager attention. A name's first word is its model type."""
    model_type = name.split()[0]
    kind = transformers.CONFIG_MAPPING[model_type]
    settings = model_types.small_settings(model_type)
    for key in settings.keys() & {"num_hidden_layers", "n_layer", "num_layers"}:
        settings[key] = 2
    settings.pop("layer_types", None)
    config = kind(**settings | (_DECODERS | _ENCODERS).get(name, {}) | changes)
    return model_types.build(config, "eager")
