"""Token ids to text, a token at a time. It is the one way in which generated text is decoded.

The tokenizers library decodes whole lists, and its own stream holds back all that ends in U+FFFD.
Under byte fallback, one broken character also costs it the whole characters before it. So a token
that is part of a character is turned back into bytes here, for Python's incremental decoder.
"""

import codecs
import json
import re
from collections.abc import Collection
from typing import Protocol

import tokenizers

_BROKEN = "\ufffd"
_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
# A byte-level vocabulary writes these bytes as themselves, and the others from U+0100 on.
_PRINTED = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF = {chr(byte): byte for byte in _PRINTED} | {
    chr(0x100 + n): byte for n, byte in enumerate(sorted({*range(0x100)} - {*_PRINTED}))
}
_STRAY_BYTES = dict.fromkeys(range(0xDC80, 0xDD00), _BROKEN)
# What loses its spaces under `clean_up_tokenization_spaces`, and an ending that may grow into that.
_SPACED = (" .", " ?", " !", " ,", " ' ", " n't", " 'm", " 's", " 've", " 're")
_UNSETTLED = re.compile(r" [ 'nvr]{0,32}\Z")


class Vocabulary:
    """What decoding needs to know of a tokenizer."""

    def __init__(
        self, tokenizer: tokenizers.Tokenizer, end_tokens: Collection[int], cleans_up: bool
    ) -> None:
        self.tokenizer, self.end_tokens, self.cleans_up = tokenizer, end_tokens, cleans_up
        added = tokenizer.get_added_tokens_decoder()
        self.special = {number: token.content for number, token in added.items() if token.special}
        # Some tokenizers drop the space before a text's first word. This token goes before it.
        self.lead = tokenizer.encode("a", add_special_tokens=False).ids[-1:]
        decoder = json.loads(tokenizer.decoder.__getstate__()) if tokenizer.decoder else {}
        steps = {step.get("type") for step in decoder.get("decoders", [decoder])}
        self.is_byte_level, self.falls_back = "ByteLevel" in steps, "ByteFallback" in steps

    def text_after(self, before: list[int], token: int) -> str:
        decode = self.tokenizer.decode
        return str(decode([*before, token], False)[len(decode(before, False)) :])

    def bytes_of(self, token: int) -> bytes | None:
        """None unless the vocabulary spells this token in bytes."""
        spelling = self.tokenizer.id_to_token(token) or ""
        if self.falls_back and (match := _BYTE_TOKEN.fullmatch(spelling)):
            return bytes.fromhex(match[1])
        if self.is_byte_level and _BYTE_OF.keys() >= set(spelling):
            return bytes(map(_BYTE_OF.__getitem__, spelling))
        return None


class _HasVocabulary(Protocol):
    vocabulary: Vocabulary | None


class Pieces:
    """One sequence's text as it grows, in constant time for each token."""

    def __init__(
        self, codec: _HasVocabulary, follows_text: bool, skip_special_tokens: bool = True
    ) -> None:
        self._vocabulary = vocabulary = codec.vocabulary
        self._skipped = vocabulary.special if vocabulary and skip_special_tokens else {}
        self._before = vocabulary.lead if vocabulary and follows_text else []
        self._bytes, self._unsettled = b"", ""

    def add(self, token_id: int, is_last: bool) -> str | None:
        """The text that no later token can change. None if there is no tokenizer."""
        if (vocabulary := self._vocabulary) is None:
            return None
        is_shown = token_id not in vocabulary.end_tokens and token_id not in self._skipped
        text = vocabulary.text_after(self._before, token_id) if is_shown else ""
        part = vocabulary.bytes_of(token_id) if _BROKEN in text else None
        if part is not None:
            self._before = vocabulary.lead
        elif text or (is_shown and vocabulary.tokenizer.id_to_token(token_id) is not None):
            self._before = [token_id]
        if part is not None or self._bytes:
            text = self._whole_characters(text.encode() if part is None else part, is_last)
        return self._cleaned_up(text, is_last) if vocabulary.cleans_up else text

    def hidden_text(self, token_id: int) -> str | None:
        """The text of a special token that is skipped."""
        return self._skipped.get(token_id)

    def _whole_characters(self, more: bytes, is_last: bool) -> str:
        """As in tokenizers, byte fallback marks every stray byte, and not each broken character."""
        assert self._vocabulary is not None
        data = self._bytes + more
        errors = "surrogateescape" if self._vocabulary.falls_back else "replace"
        text, used = codecs.utf_8_decode(data, errors, is_last)
        self._bytes = data[used:]
        return text.translate(_STRAY_BYTES)

    def _cleaned_up(self, more: str, is_last: bool) -> str:
        text = self._unsettled + more
        ending = None if is_last else _UNSETTLED.search(text)
        text, self._unsettled = (text[: ending.start()], ending[0]) if ending else (text, "")
        for spaced in _SPACED:
            text = text.replace(spaced, spaced.strip())
        return text
