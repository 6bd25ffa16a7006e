"""What a folder keeps of a tokenizer: its file, and the settings that such a file cannot hold."""

import os
from typing import Any

import tokenizers

from te_softmax.folders.reading import reading


def _lacks_a_tokenizer(checkpoint: str) -> bool:
    if not os.path.isdir(checkpoint):  # a loaded model may have no name, or outlive its folder
        return not checkpoint or checkpoint.startswith((".", "/"))
    return not any(name.startswith(("tokenizer", "vocab")) for name in os.listdir(checkpoint))


def load(given: Any, model_name: str, trust_remote_code: bool) -> Any:
    """None only if none was given and the model has none."""
    if given is None or isinstance(given, str | os.PathLike):
        name = os.path.expanduser(given or model_name or "")
        if given is None and _lacks_a_tokenizer(name):
            return None
        import transformers

        with reading(f"the tokenizer of {name}"):
            loaded = transformers.AutoTokenizer.from_pretrained(
                name, trust_remote_code=bool(trust_remote_code)
            )
        # For a model without tokenizer files, transformers makes one of special tokens alone.
        if len(loaded) <= len(loaded.all_special_ids):
            if given is None:
                return None
            raise ValueError(f"{given} holds no tokenizer")
        given = loaded
    if not isinstance(backend(given), tokenizers.Tokenizer):
        raise TypeError(
            f"tokenizer is a {type(given).__name__}; expected one backed by the tokenizers library"
        )
    return given


def backend(tokenizer: Any) -> Any:
    return getattr(tokenizer, "backend_tokenizer", tokenizer)


def plain(tokenizer: Any) -> tokenizers.Tokenizer | None:
    """A copy without the truncation and padding of its file or its last call."""
    if tokenizer is None:
        return None
    own = tokenizers.Tokenizer.from_str(backend(tokenizer).to_str())
    own.no_truncation()
    own.no_padding()
    return own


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
        "control_tokens": _control_tokens(tokenizer),
        "split_special_tokens": bool(tokenizer.split_special_tokens),
        "clean_up_tokenization_spaces": _cleans_up(tokenizer),
        "padding_side": tokenizer.padding_side,
        "truncation_side": tokenizer.truncation_side,
        "model_max_length": int(limit) if 0 < limit < max_positions else None,
    }


def _control_tokens(tokenizer: Any) -> list[str]:
    """Those that no message may spell, if the checkpoint asks for that."""
    if not getattr(tokenizer, "sanitize_control_tokens", False):
        return []
    named, templates = tokenizer.chat_control_tokens, tokenizer.chat_template or ""
    if named is None:
        named = "".join(templates.values()) if isinstance(templates, dict) else templates
    added = tokenizer.added_tokens_decoder.values()
    return [t.content for t in added if t.special or (t.content in named and t.content.strip())]


def _cleans_up(tokenizer: Any) -> bool:
    """transformers ignores the setting for BPE, unless a second one insists."""
    insists = "clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output"
    is_bpe = isinstance(backend(tokenizer).model, tokenizers.models.BPE)
    return bool(
        tokenizer.clean_up_tokenization_spaces and (not is_bpe or getattr(tokenizer, insists, True))
    )
