"""Every text model type of the installed transformers, as a tiny model with random weights."""

import copy

import torch
import transformers
from transformers.models.auto import modeling_auto

# The first of these that has a model type builds it.
_KINDS = {
    transformers.AutoModelForSeq2SeqLM: modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    transformers.AutoModelForMaskedLM: modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
    transformers.AutoModelForCausalLM: modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    transformers.AutoModelForSequenceClassification: (
        modeling_auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES
    ),
    transformers.AutoModelForTokenClassification: (
        modeling_auto.MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING_NAMES
    ),
    transformers.AutoModelForQuestionAnswering: (
        modeling_auto.MODEL_FOR_QUESTION_ANSWERING_MAPPING_NAMES
    ),
    transformers.AutoModelForTextEncoding: modeling_auto.MODEL_FOR_TEXT_ENCODING_MAPPING_NAMES,
}
LOADERS = {name: loader for loader, names in reversed(_KINDS.items()) for name in names}
VOCABULARY = 128
_MOST_WEIGHTS = 20_000_000

# Windows and selections are shorter than the inputs, so that they hide something.
_SIZES = {
    1: "n_group topk_group num_expert_group first_k_dense_replace mamba_n_groups n_groups",
    2: """num_key_value_heads num_kv_heads num_experts_per_tok moe_topk moe_k top_k_experts
        encoder_layers decoder_layers num_encoder_layers num_decoder_layers depth index_n_heads
        linear_num_key_heads o_groups num_experts_per_token index_num_heads""",
    4: """num_hidden_layers n_layer n_layers num_layers num_attention_heads n_head n_heads num_heads
        encoder_attention_heads decoder_attention_heads num_encoder_attention_heads
        num_decoder_attention_heads num_experts num_local_experts n_routed_experts moe_num_experts
        linear_num_value_heads linear_num_heads index_topk zero_expert_num""",
    6: "sliding_window sliding_window_size attention_chunk_size local_attention window_size",
    8: """qk_rope_head_dim qk_nope_head_dim rotary_dim mamba_d_state state_size ssm_state_size
        mamba_chunk_size chunk_size mamba_n_heads mamba_num_heads hidden_size_per_layer_input""",
    16: """head_dim d_kv d_head v_head_dim qk_head_dim kv_channels attention_head_dim kv_lora_rank
        q_lora_rank o_lora_rank index_head_dim linear_key_head_dim linear_value_head_dim
        linear_head_dim mamba_d_head mamba_head_dim global_head_dim""",
    32: """intermediate_size moe_intermediate_size shared_expert_intermediate_size d_ff d_inner dff
        ffn_dim encoder_ffn_dim decoder_ffn_dim ffn_hidden_size expert_ffn_hidden_size hidden_dim
        shared_intermediate_size intermediate_size_mlp moe_shared_expert_intermediate_size
        dense_intermediate_size shared_experts_intermediate_size""",
    64: """hidden_size d_model n_embd dim emb_dim embed_dim embedding_size embedding_dim lru_width
        word_embed_proj_dim pooler_hidden_size audio_hidden_size""",
    128: "mamba_d_ssm",
    VOCABULARY: """vocab_size src_vocab_size tgt_vocab_size decoder_vocab_size entity_vocab_size
        vocab_size_per_layer_input""",
}
_SIZE_OF = {name: size for size, names in _SIZES.items() for name in names.split()}
# What the table above cannot guess.
_ALTERNATING = {"attn_layer_period": 2, "attn_layer_offset": 1}
_HYBRID = {"layers_block_type": ["linear_attention", "hybrid"] * 2, "num_key_value_heads": 4}
_HYBRID |= {"attention_head_dim": 32, "kv_channels": 16}
_SPECIAL = {
    "bamba": {"attn_layer_indices": [1, 3]},
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0}}
    | {"ffn_config": {"hidden_size": 64, "ffn_hidden_size": 32}},
    "blt": {"encoder_hash_byte_group_vocab": 64},
    "deepseek_v2": {"num_experts_per_tok": 2},
    "dory": {"n_input_layers": 2, "n_recurrent_layers": 2, "n_output_layers": 2}
    | {"num_hidden_layers": 6, "layer_types": ["full_attention", "mlp"] * 3},
    "dots1": {"n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2},
    "esm": {"vocab_size": VOCABULARY, "pad_token_id": 1},
    "esmc": {"num_key_value_heads": 4},
    "falcon_h1": {"mamba_d_head": 16, "mamba_n_heads": 8, "mamba_d_ssm": 128},
    "gemma3n_text": {"num_kv_shared_layers": 0, "intermediate_size": 32},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "granitemoehybrid": {"layer_types": ["linear_attention", "full_attention"] * 2},
    "hunyuan_v1_dense": {"head_dim": 16},
    "hunyuan_v1_moe": {"head_dim": 16},
    "jamba": _ALTERNATING,
    "kolibri1_1": {"index_layers": [1, 3], "kv_source_layers": [0, 1, 2, 3]}
    | {"index_pool_size": 8, "index_compression": 2},
    "layoutlmv3": {"coordinate_size": 12, "shape_size": 8},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "lilt": {"hidden_size": 96, "channel_shrink_ratio": 2},
    "longcat_flash": {"head_dim": 8, "num_layers": 2},
    "mamba2": {"num_heads": 8},
    "ministral": {"head_dim": 16},
    "nemotron": {"num_key_value_heads": 2},
    "perceiver": {"d_latents": 64, "num_latents": 8, "num_self_attends_per_block": 2},
    "qwen4_exp_text": {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 16}
    | {"indexer_budget": 4, "indexer_compress_ratio": 2},
    "reformer": {"axial_pos_embds_dim": (32, 32)},
    "xlstm": {"hidden_size": 256, "embedding_dim": 256, "num_blocks": 4},
    "xmod": {"default_language": "en_XX"},
    "zamba": _HYBRID,
    "zamba2": _HYBRID,
    "zaya": {"num_experts_per_tok": 1},
}


def _shrunk(config, special):
    """The arguments that make a small configuration of the same kind."""
    settings = {}
    for name, value in vars(config).items():
        if isinstance(value, transformers.PreTrainedConfig):
            settings[name] = type(value)(**_shrunk(value, _SPECIAL.get(value.model_type, {})))
        elif name in _SIZE_OF and type(value) is int:
            settings[name] = _SIZE_OF[name]
        elif name.endswith(("_token_id", "_token_index")) and type(value) is int:
            settings[name] = value if value < VOCABULARY else 3
        elif name == "layer_types" and value and hasattr(config, "num_hidden_layers"):
            settings[name] = (list(dict.fromkeys(value)) * 4)[:4]
    if "kv_lora_rank" in settings and "num_key_value_heads" in settings:
        settings["num_key_value_heads"] = settings["num_attention_heads"]
        settings.pop("head_dim", None)
    return settings | special


def small_settings(model_type):
    return _shrunk(transformers.CONFIG_MAPPING[model_type](), _SPECIAL.get(model_type, {}))


def configuration(model_type):
    return transformers.CONFIG_MAPPING[model_type](**small_settings(model_type))


def build(config, implementation):
    """The same weights at every call, large enough for each token to depend on all it sees."""
    loader = LOADERS[config.model_type]
    torch.manual_seed(0)
    model = loader.from_config(copy.deepcopy(config), attn_implementation=implementation)
    for weight in model.parameters():
        if weight.is_floating_point():
            weight.data += 0.1 * torch.randn_like(weight)
    return model.eval()


def check_size(config):
    with torch.device("meta"):
        model = LOADERS[config.model_type].from_config(copy.deepcopy(config))
    if (count := model.num_parameters()) > _MOST_WEIGHTS:
        raise ValueError(f"still has {count} weights")


@torch.no_grad()
def outputs(model, padding):
    """The model's first output, at the real tokens of a batch of two."""
    tokens = torch.randint(5, VOCABULARY, (2, 12), generator=torch.Generator().manual_seed(1))
    real = torch.ones_like(tokens)
    real[0, {None: slice(0), "left": slice(4), "right": slice(8, None)}[padding]] = 0
    inputs = {"input_ids": tokens, "attention_mask": real if padding else None}
    if model.config.is_encoder_decoder:
        inputs["decoder_input_ids"] = tokens[:, :7].flip(0)
    torch.manual_seed(0)
    out = model(**inputs)[0]
    return out[real == 1] if out.shape[:2] == real.shape else out
