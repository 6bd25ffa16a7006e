"""Between what people write and token ids, in both directions."""

import itertools
import numbers
import os
from array import array
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import tokenizers

from onnx_ops.artifact import chat
from onnx_ops.artifact.manifest import TOKENIZER_FILE, Manifest
from onnx_ops.artifact.pieces import Pieces, Vocabulary

Prompt = str | Iterable[int] | Sequence[chat.Message]
# Tokenizing takes a second and 160 MB for each million characters. Text has about four a token.
_LEAST_LIMIT, _CHARACTERS_PER_POSITION = 1_000_000, 32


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
    return isinstance(prompt, Sequence) and any(
        isinstance(part, Mapping) for part in itertools.islice(prompt, 2)
    )


def require_short(name: str, characters: int, manifest: Manifest) -> None:
    most = max(_LEAST_LIMIT, _CHARACTERS_PER_POSITION * manifest.max_positions)
    if characters > most:
        raise ValueError(
            f"{name} has over {most:,} characters, which is far more than the model's context of "
            f"{manifest.max_positions} tokens holds; shorten the prompt"
        )


class Codec:
    """An exported folder's tokenizer and chat template. It may have neither."""

    def __init__(self, folder: Path, manifest: Manifest) -> None:
        self._manifest = manifest
        self.tokenizer = _read(folder, manifest) if manifest.has_tokenizer else None
        ends, cleans_up = frozenset(manifest.eos_token_ids), manifest.clean_up_tokenization_spaces
        self.vocabulary = self.tokenizer and Vocabulary(self.tokenizer, ends, cleans_up)

    def decode(self, ids: list[int], follows_text: bool, is_last: bool = True) -> str | None:
        """Unless `is_last`, it leaves out an ending that a later token could still change."""
        pieces, last = Pieces(self, follows_text), len(ids) - 1 if is_last else None
        texts = (pieces.add(token, n == last) or "" for n, token in enumerate(ids))
        return None if self.tokenizer is None else "".join(texts)

    def encode(self, name: str, prompt: Prompt) -> list[int]:
        """`name` is for the messages."""
        return self.tokens(name, prompt).tolist()

    def tokens(
        self,
        name: str,
        prompt: Prompt,
        tools: Sequence[Mapping[str, Any]] | None = None,
        template_options: Mapping[str, Any] | None = None,
    ) -> "array[int]":
        ids: Sequence[Any]
        if isinstance(prompt, str):
            ids = self._tokenize(name, [prompt], add_special_tokens=True) if prompt else []
        elif is_conversation(prompt):
            parts = chat.parts(self._manifest, prompt, tools, template_options)  # type: ignore[arg-type]
            ids = self._tokenize(name, parts, add_special_tokens=False)
        elif isinstance(prompt, Mapping):
            raise TypeError(
                f"{name} is one message; pass a list of conversations, such as [messages]"
            )
        elif isinstance(prompt, Iterable) and not isinstance(prompt, bytes):
            ids = self._listed(name, prompt)
        else:
            raise TypeError(f"{name} is {prompt!r:.80}; expected a text or a list of token ids")
        if not ids:
            start = self._manifest.special_tokens.get("bos_token")
            advice = f", or {start!r} to start from nothing" if start else ""
            raise ValueError(f"{name} is empty; give something to continue{advice}")
        count = self._manifest.vocab_size
        if not (set(map(type, ids)) == {int} and min(ids) >= 0 and max(ids) < count):
            for token in ids:  # which takes ten times as long
                if not (isinstance(token, numbers.Integral) and 0 <= int(token) < count):
                    raise ValueError(
                        f"{name} holds the token {token!r:.80}; expected ids from 0 to {count - 1}"
                    )
        return array("i", ids)

    def _listed(self, name: str, ids: Any) -> list[Any]:
        most = 2 * self._manifest.max_positions  # below which the caller's message is more exact
        is_array = hasattr(ids, "tolist") and hasattr(ids, "__getitem__")
        listed = ids[: most + 1].tolist() if is_array else list(itertools.islice(ids, most + 1))
        if len(listed) > most:
            raise ValueError(
                f"the tokens of {name} far exceed the model's context of "
                f"{self._manifest.max_positions}; shorten the prompt"
            )
        return listed

    def _tokenize(self, name: str, parts: Iterable[str], add_special_tokens: bool) -> list[int]:
        if self.tokenizer is None:
            raise ValueError(
                "this folder has no tokenizer, so it takes only token ids; give one to the export"
            )
        taken, length = [], 0
        for part in parts:
            taken.append(part)
            require_short(name, length := length + len(part), self._manifest)
        text = "".join(taken)
        if text.encode(errors="replace").decode() != text:
            raise ValueError(f"{name} is not valid Unicode; pass it as UTF-8")
        return self.tokenizer.encode(text, add_special_tokens=add_special_tokens).ids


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
