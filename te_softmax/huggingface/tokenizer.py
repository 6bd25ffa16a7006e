"""What a folder keeps of a tokenizer: its file, and the settings that such a file cannot hold."""

from pathlib import Path
from typing import Any

import tokenizers

from te_softmax.huggingface.loading import backend


def save(tokenizer: Any, path: Path) -> None:
    """Leaves out the truncation and padding of its file or its last call, as transformers does."""
    own = tokenizers.Tokenizer.from_str(backend(tokenizer).to_str())
    own.no_truncation()
    own.no_padding()
    own.save(str(path))


def settings(tokenizer: Any, max_positions: int) -> dict[str, Any]:
    """The manifest's fields. A bare `tokenizers.Tokenizer` has only one of them."""
    if tokenizer is None:
        return {}
    if tokenizer is backend(tokenizer):
        return {"split_special_tokens": tokenizer.encode_special_tokens}
    template, special = tokenizer.chat_template, tokenizer.special_tokens_map
    limit = tokenizer.model_max_length  # a huge number, if it has no limit
    return {
        "special_tokens": {name: text for name, text in special.items() if isinstance(text, str)},
        "chat_template": template.get("default") if isinstance(template, dict) else template,
        "named_chat_templates": template if isinstance(template, dict) else {},
        "split_special_tokens": bool(tokenizer.split_special_tokens),
        "clean_up_tokenization_spaces": _cleans_up(tokenizer),
        "padding_side": tokenizer.padding_side,
        "truncation_side": tokenizer.truncation_side,
        "model_max_length": int(limit) if 0 < limit < max_positions else None,
    }


def _cleans_up(tokenizer: Any) -> bool:
    """transformers ignores the setting for BPE, unless a second one insists."""
    insists = "clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output"
    is_bpe = isinstance(backend(tokenizer).model, tokenizers.models.BPE)
    return bool(
        tokenizer.clean_up_tokenization_spaces and (not is_bpe or getattr(tokenizer, insists, True))
    )
