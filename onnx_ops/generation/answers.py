"""What a caller gets: each request's tokens as they come, with their text, up to a stop text."""

import contextlib
import itertools
from collections.abc import Generator, Iterable, Sequence
from dataclasses import dataclass, field

from onnx_ops.artifact.pieces import Pieces
from onnx_ops.generation.request import Request


@dataclass(frozen=True)
class Result:
    """What one prompt generated. Results are equal if their tokens and texts are.

    Attributes:
        text: None if the folder has no tokenizer.
        finish_reason: "stop" after an end token or a stop text, or else "length".
        logprobs: if asked for, one dict for each new token, from token id to log-probability.
        reused_tokens: how many of the prompt's tokens were already in the cache.
    """

    token_ids: list[int]
    text: str | None
    finish_reason: str | None = field(default=None, compare=False)
    logprobs: list[dict[int, float]] | None = field(default=None, compare=False)
    reused_tokens: int = field(default=0, compare=False)


@dataclass(frozen=True)
class Token:
    """One new token of prompt number `index`, and the text that it completes.

    The other fields are as in `Result`. Only a prompt's last token has a `finish_reason`.
    """

    index: int
    token_id: int
    text: str | None
    finish_reason: str | None = field(default=None, compare=False)
    logprobs: dict[int, float] | None = field(default=None, compare=False)
    reused_tokens: int = field(default=0, compare=False)


def stop_texts(stop: object) -> list[str]:
    if stop is None:
        return []
    is_one = isinstance(stop, str | bytes) or not isinstance(stop, Iterable)
    texts = [stop] if is_one else list(stop)  # type: ignore[call-overload]
    for text in texts:
        if not isinstance(text, str) or not text:
            raise ValueError(
                f"stop has {text!r}; expected a text that is not empty, or a list of them"
            )
    return texts  # type: ignore[return-value]


def require_visible(stops: Sequence[str], skipped: Iterable[str]) -> None:
    """A special token that is skipped can be a stop text, but cannot be part of one."""
    for token, stop in itertools.product(skipped, stops):
        if token in stop and token != stop:
            raise ValueError(
                f"stop has {stop!r}, which no text holds while {token!r} is skipped; stop at that "
                "token alone, or pass skip_special_tokens=False"
            )


class Answer:
    """Reads one request's new tokens."""

    def __init__(self, request: Request, pieces: Pieces, stops: Sequence[str]) -> None:
        self._request, self._pieces, self._stops = request, pieces, stops
        self._read = request.prompt_length
        self._held = ""  # which may grow into a stop text

    def next(self) -> Token | None:
        request = self._request
        if self._read == len(request.tokens):
            if request.error is not None:
                raise request.error
            return None
        token, place = request.tokens[self._read], self._read - request.prompt_length
        self._read += 1
        reason = request.finish_reason(self._read)
        if self._stops and self._pieces.hidden_text(token) in self._stops:
            reason = "stop"
        text = self._pieces.add(token, is_last=reason is not None)
        if self._stops and text is not None:
            text, has_stopped = self._before_stop(text, is_last=reason is not None)
            reason = "stop" if has_stopped else reason
        if reason:
            request.is_done = True
        logprobs = request.logprobs[place] if request.logprobs else None
        return Token(request.index, token, text, reason, logprobs, request.reused_tokens)

    def _before_stop(self, piece: str, is_last: bool) -> tuple[str, bool]:
        text = self._held + piece
        if starts := [start for stop in self._stops if (start := text.find(stop)) >= 0]:
            return text[: min(starts)], True
        end = len(text) if is_last else min(_start_of_a_part(stop, text) for stop in self._stops)
        self._held = text[end:]
        return text[:end], False


def _start_of_a_part(stop: str, text: str) -> int:
    """Where the longest ending of `text` starts that `stop` begins with."""
    start = max(len(text) - len(stop), 0)
    while (start := text.find(stop[0], start)) >= 0 and not stop.startswith(text[start:]):
        start += 1
    return len(text) if start < 0 else start


def tokens_of(
    changes: Generator[Request, None, None], answers: dict[int, Answer]
) -> Generator[Token, None, None]:
    """`changes` names a request whenever it may have more. `answers` are by index."""
    with contextlib.closing(changes):
        while answers:
            index = next(changes).index
            while index in answers and (token := answers[index].next()):
                if token.finish_reason:
                    del answers[index]
                yield token
