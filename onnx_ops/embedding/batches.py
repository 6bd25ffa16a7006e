"""Tokenizes texts, and groups those of a like length into batches of a bounded number of tokens."""

from collections.abc import Iterator, Sequence

import numpy as np
import numpy.typing as npt
import tokenizers

Text = str | Sequence[str]  # or a pair
Tokens = npt.NDArray[np.int32]  # [2, length]: the ids and their types
MOST_CHARACTERS = 1_000_000  # of one text; the rest is cut off unread
_AT_ONCE, _SORTED_TOGETHER = 256, 16384


def checked(index: int, text: object, prompt: str, side: str, *, pairs: bool) -> Text:
    def one(part: str) -> str:
        part = part[:MOST_CHARACTERS] if side == "right" else part[-MOST_CHARACTERS:]
        if part.encode(errors="replace").decode() != part:
            raise ValueError(f"text {index} is not valid Unicode; pass it as UTF-8")
        return part

    if isinstance(text, str):
        return prompt + one(text)
    if (
        pairs
        and isinstance(text, list | tuple)
        and [isinstance(t, str) for t in text] == [True] * 2
    ):
        return prompt + one(text[0]), one(text[1])
    expected = "a text or a pair of texts" if pairs else "a text"
    raise TypeError(f"text {index} is {text!r:.80}; expected {expected}")


def _tokenized(tokenizer: tokenizers.Tokenizer, texts: Sequence[Text]) -> Iterator[Tokens]:
    start = 0
    while start < len(texts):
        # What is cut off a text stays in memory until its group is done.
        sizes = np.cumsum([len("".join(text)) for text in texts[start : start + _AT_ONCE]])
        end = start + max(int(np.searchsorted(sizes, MOST_CHARACTERS)), 1)
        for encoded in tokenizer.encode_batch_fast(texts[start:end]):
            yield np.array([encoded.ids, encoded.type_ids], np.int32)
        start = end


def batches(
    tokenizer: tokenizers.Tokenizer, texts: Sequence[Text], most_tokens: int, pad_id: int
) -> Iterator[tuple[list[int], dict[str, npt.NDArray[np.int64]]]]:
    """Which texts each batch holds, and its tensors, padded on the right."""
    for first in range(0, len(texts), _SORTED_TOGETHER):
        tokens = list(_tokenized(tokenizer, texts[first : first + _SORTED_TOGETHER]))
        order = sorted(range(len(tokens)), key=lambda index: -tokens[index].shape[1])
        start = 0
        while start < len(order):
            width = max(tokens[order[start]].shape[1], 1)
            chosen = order[start : start + max(most_tokens // width, 1)]
            ids, types, mask = np.zeros((3, len(chosen), width), np.int64)
            ids[:] = pad_id
            for row, index in enumerate(chosen):
                real = slice(tokens[index].shape[1])
                (ids[row, real], types[row, real]), mask[row, real] = tokens[index], 1
            feeds = {"input_ids": ids, "attention_mask": mask, "token_type_ids": types}
            yield [first + index for index in chosen], feeds
            start += len(chosen)
