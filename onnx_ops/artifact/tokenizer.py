"""Between what people write and token ids, in both directions."""

import numbers
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import tokenizers

from onnx_ops.artifact import chat
from onnx_ops.artifact.manifest import TOKENIZER_FILE, Manifest

Prompt = str | Iterable[int] | Sequence[chat.Message]
# What loses its spaces under `clean_up_tokenization_spaces`, and an ending that may grow into that.
_SPACED = (" .", " ?", " !", " ,", " ' ", " n't", " 'm", " 's", " 've", " 're")
_UNSETTLED = re.compile(r" [ 'nvr]*\Z")


def load_tokenizer(
    folder: str | os.PathLike[str], *, pad: bool = False, truncate: bool = False
) -> tokenizers.Tokenizer:
    """An exported folder's tokenizer, set up to give the ids that transformers gives.

    Args:
        pad: pads a batch to its longest text, with the tokenizer's own token and on its own side.
        truncate: cuts each text at the model's limit.
    """
    folder = Path(folder).expanduser()
    manifest = Manifest.read(folder)
    if not manifest.has_tokenizer:
        raise ValueError(f"{folder} has no tokenizer; give one to the export")
    tokenizer = _read(folder, manifest)
    if pad:
        token = manifest.special_tokens.get("pad_token", "[PAD]")
        token_id = tokenizer.token_to_id(token) or 0  # the mask hides any token
        tokenizer.enable_padding(direction=manifest.padding_side, pad_id=token_id, pad_token=token)
    if truncate:
        limit = manifest.model_max_length or manifest.max_positions
        tokenizer.enable_truncation(limit, direction=manifest.truncation_side)
    return tokenizer


def is_conversation(prompt: Prompt) -> bool:
    return isinstance(prompt, Sequence) and any(isinstance(part, Mapping) for part in prompt)


class Codec:
    """An exported folder's tokenizer and chat template. It may have neither."""

    def __init__(self, folder: Path, manifest: Manifest) -> None:
        self._manifest = manifest
        self.tokenizer = _read(folder, manifest) if manifest.has_tokenizer else None
        # Some tokenizers drop the space before a text's first word. These tokens go before it.
        self._lead = (
            self.tokenizer.encode("a", add_special_tokens=False).ids if self.tokenizer else []
        )

    def decode(self, ids: list[int], follows_text: bool, is_last: bool = True) -> str | None:
        """Unless `is_last`, it is empty while a later token could still change it."""
        if self.tokenizer is None:
            return None
        lead = self._lead if follows_text else []
        ids = [i for i in ids if i not in self._manifest.eos_token_ids]
        text = str(self.tokenizer.decode(lead + ids)[len(self.tokenizer.decode(lead)) :])
        if not is_last and text.endswith("\ufffd"):  # part of a character
            return ""
        if self._manifest.clean_up_tokenization_spaces:
            if not is_last and _UNSETTLED.search(text):
                return ""
            for spaced in _SPACED:
                text = text.replace(spaced, spaced.strip())
        return text

    def encode(self, name: str, prompt: Prompt) -> list[int]:
        """`name` is for the messages."""
        ids: Sequence[object]
        if isinstance(prompt, str):
            ids = self._tokenize(name, prompt, add_special_tokens=True) if prompt else []
        elif is_conversation(prompt):
            text = chat.render(self._manifest, prompt)  # type: ignore[arg-type]
            ids = self._tokenize(name, text, add_special_tokens=False)
        elif isinstance(prompt, Mapping):
            raise TypeError(
                f"{name} is one message; pass a list of conversations, such as [messages]"
            )
        elif isinstance(prompt, Iterable) and not isinstance(prompt, bytes):
            ids = prompt.tolist() if hasattr(prompt, "tolist") else list(prompt)
        else:
            raise TypeError(f"{name} is {prompt!r}; expected a text or a list of token ids")
        if not ids:
            start = self._manifest.special_tokens.get("bos_token")
            advice = f", or {start!r} to start from nothing" if start else ""
            raise ValueError(f"{name} is empty; give something to continue{advice}")
        checked, count = [], self._manifest.vocab_size
        for token in ids:
            if not (isinstance(token, numbers.Integral) and 0 <= int(token) < count):
                raise ValueError(
                    f"{name} holds the token {token!r}; expected ids from 0 to {count - 1}"
                )
            checked.append(int(token))
        return checked

    def _tokenize(self, name: str, text: str, add_special_tokens: bool) -> list[int]:
        if self.tokenizer is None:
            raise ValueError(
                "this folder has no tokenizer, so it takes only token ids; give one to the export"
            )
        if text.encode(errors="replace").decode() != text:
            raise ValueError(f"{name} is not valid Unicode; pass it as UTF-8")
        return self.tokenizer.encode(text, add_special_tokens=add_special_tokens).ids


class Pieces:
    """One sequence's text as it grows. The pieces join to the text of all its tokens."""

    def __init__(self, codec: Codec, follows_text: bool) -> None:
        self._codec, self._follows_text = codec, follows_text
        self._pending: list[int] = []

    def add(self, token_id: int, is_last: bool) -> str | None:
        self._pending.append(token_id)
        text = self._codec.decode(self._pending, self._follows_text, is_last)
        if text == "" and not is_last:
            return ""
        self._pending, self._follows_text = [], True
        return text


def _read(folder: Path, manifest: Manifest) -> tokenizers.Tokenizer:
    path = folder / TOKENIZER_FILE
    # A server installs with --no-deps, so pip has not checked this.
    if not tokenizers.__version__.startswith("0."):
        raise RuntimeError(
            f"tokenizers {tokenizers.__version__} is not supported; run "
            "`pip install 'tokenizers<1'`"
        )
    try:
        tokenizer = tokenizers.Tokenizer.from_file(str(path))
    except Exception as error:  # tokenizers raises nothing narrower
        raise ValueError(f"cannot read {path} ({error}); export the model again") from None
    # A file that version 0.1.0 exported may hold both.
    tokenizer.no_padding()
    tokenizer.no_truncation()
    tokenizer.encode_special_tokens = manifest.split_special_tokens
    return tokenizer
