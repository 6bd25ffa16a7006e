"""Tokenizes texts, and groups those of a like length into batches of a bounded number of tokens."""

from array import array
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate
from typing import Any

import numpy as np
import numpy.typing as npt
import tokenizers

Text = str | Sequence[str]  # or a pair
Numbers = npt.NDArray[np.int64]
Batch = tuple[list[int], dict[str, Numbers]]  # which texts, and their tensors, padded on the right
MOST_CHARACTERS = 1_000_000  # of one text; the rest is cut off unread
_AT_ONCE, _SORTED_TOGETHER = 1024, 16384
_TENSORS = "input_ids", "token_type_ids", "attention_mask"


def checked(index: int, text: Any, prompt: str, side: str, *, pairs: bool) -> Text:
    def one(part: str) -> str:
        part = part[:MOST_CHARACTERS] if side == "right" else part[-MOST_CHARACTERS:]
        if part.encode(errors="replace").decode() != part:
            raise ValueError(f"text {index} is not valid Unicode; pass it as UTF-8")
        return part

    if isinstance(text, str):
        return prompt + one(text)
    is_pair = isinstance(text, list | tuple) and len(text) == 2
    if pairs and is_pair and all(isinstance(part, str) for part in text):
        return prompt + one(text[0]), one(text[1])
    expected = "a text or a pair of texts" if pairs else "a text"
    raise TypeError(f"text {index} is {text!r:.80}; expected {expected}")


def _tokenized(tokenizer: tokenizers.Tokenizer, texts: Sequence[Text]) -> tuple[Numbers, list[int]]:
    """Ids, types and mask, as three rows with the texts end to end, and each text's length."""
    ids, types, lengths, start = array("q"), array("q"), [], 0
    while start < len(texts):
        # What is cut off a text stays in memory until its group is done.
        sizes = accumulate(
            len(text) if isinstance(text, str) else sum(map(len, text))
            for text in texts[start : start + _AT_ONCE]
        )
        end = start + max(bisect_left(list(sizes), MOST_CHARACTERS), 1)
        for encoded in tokenizer.encode_batch_fast(texts[start:end]):
            ids.fromlist(encoded.ids)
            types.fromlist(encoded.type_ids)
            lengths.append(len(encoded))
        start = end
    mask = array("q", [1]) * len(ids)
    return np.frombuffer(ids + types + mask, np.int64).reshape(3, -1), lengths


def batches(
    tokenizer: tokenizers.Tokenizer,
    texts: Sequence[Text],
    most_tokens: int,
    pad_id: int,
    width_for: Callable[[int], int],
) -> Iterator[Batch]:
    """`width_for` gives a batch's width from its longest text's length."""
    for first in range(0, len(texts), _SORTED_TOGETHER):
        tokens, lengths = _tokenized(tokenizer, texts[first : first + _SORTED_TOGETHER])
        starts = [0, *accumulate(lengths)]
        order, done = sorted(range(len(lengths)), key=lengths.__getitem__, reverse=True), 0
        while done < len(order):
            width = width_for(max(lengths[order[done]], 1))
            chosen = order[done : done + max(most_tokens // width, 1)]
            done += len(chosen)
            padded = np.zeros((3, len(chosen), width), np.int64)
            padded[0] = pad_id
            for row, text in enumerate(chosen):
                padded[:, row, : lengths[text]] = tokens[:, starts[text] : starts[text + 1]]
            yield [first + text for text in chosen], dict(zip(_TENSORS, padded, strict=True))
