"""The keywords that transformers passes to an attention function, and that ours do not apply."""

import warnings
from collections.abc import Mapping
from typing import Any

import torch

# A model hands down whatever it was called with, so most of these were meant for another part.
_HARMLESS_BECAUSE = {
    "it says what to return, or how to compute the loss": """
        labels logits_to_keep num_items_in_batch output_hidden_states output_router_logits
        return_dict return_loss shift_labels""",
    "it is already in the queries, the keys or the mask": """
        cache cache_params cache_position encoder_hidden_states input_ids inputs_embeds
        mm_token_type_ids past_key_values position_embeddings position_ids token_type_ids
        use_cache""",
    "it is for the decoder, and reaches the encoder too": """
        decoder_attention_mask decoder_input_ids decoder_inputs_embeds decoder_position_ids
        encoder_outputs""",
    "it is for the layers that read pictures or sound": """
        cross_attention_gate grid_thw image_attention_mask image_grid_thw image_sizes
        input_features input_features_mask interpolate_pos_encoding pixel_attention_mask
        pixel_values pixel_values_videos second_per_grid_ts spatial_shapes video_grid_thw
        vision_feature_layer vision_feature_select_strategy""",
    "a tokenizer returns it beside the tokens": """
        length offset_mapping overflow_to_sample_mapping special_tokens_mask""",
    "it is a hint for other kernels": "deterministic max_length_k max_length_q seq_idx",
}
_HARMLESS = frozenset(" ".join(_HARMLESS_BECAUSE.values()).split())
_MEANINGS = {"block_indices": "a selection of blocks of keys"}


def refuse_unknown(module: torch.nn.Module, keywords: Mapping[str, Any]) -> None:
    """Raises unless each keyword is None, or has no bearing on attention's result."""
    for name, value in keywords.items():
        if value is None or name in _HARMLESS:
            continue
        if name != "output_attentions":
            meaning = f" ({_MEANINGS[name]})" if name in _MEANINGS else ""
            raise NotImplementedError(
                f"{type(module).__name__} passes its attention the keyword {name!r}{meaning}, "
                "which te_softmax cannot apply here. Leave it out if it is yours; otherwise use "
                "attn_implementation='eager'"
            )
        if value and not torch.compiler.is_compiling():  # a warning would break the graph
            warnings.warn(
                "output_attentions is set, but te_softmax never stores attention's weights; use "
                "attn_implementation='eager' to get them",
                stacklevel=2,
            )
