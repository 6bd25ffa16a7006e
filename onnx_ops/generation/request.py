"""One prompt on its way to an answer, and the call that it came with."""

from array import array
from collections import deque
from collections.abc import Callable, Collection
from dataclasses import dataclass, field

import numpy as np
import numpy.typing as npt

from onnx_ops.generation.sampling import (
    Logits,
    Sampling,
    log_probabilities,
    require_finite,
    token_counts,
)

LogitsProcessor = Callable[[list[int], Logits], npt.ArrayLike]


@dataclass(eq=False)
class Call:
    """What the requests of one `generate` or `stream` share, and their news for its thread."""

    sampling: Sampling
    seed: np.random.SeedSequence
    end_tokens: Collection[int]
    logprobs: int | None = None
    logits_processor: LogitsProcessor | None = None
    waiting: deque["Request"] = field(default_factory=deque)
    news: deque["Request"] = field(default_factory=deque)  # those that have changed
    unread_since: int = 0  # the step that made the oldest of the news
    is_closed: bool = False

    def __post_init__(self) -> None:
        is_greedy = self.sampling.temperature == 0 and not self.sampling.penalises
        self.is_plain = is_greedy and self.logprobs is None and self.logits_processor is None

    def tell(self, request: "Request", step: int) -> None:
        if not self.news:
            self.unread_since = step
        self.news.append(request)


class Request:
    def __init__(self, call: Call, index: int, prompt: "array[int]", max_new_tokens: int) -> None:
        self.call, self.index = call, index
        self.tokens = prompt  # and then the new ones
        self.prompt_length, self.longest = len(prompt), len(prompt) + max_new_tokens
        self.logprobs: list[dict[int, float]] = []
        self.logits: Logits | None = None  # while they wait for the caller's processor
        self.error: Exception | None = None
        self.is_done = False

        self.computed = 0  # how many of the tokens are in the cache
        self.pages: list[array[int]] = []  # a row of each pool's page table
        self.page_keys: list[bytes] = []
        self.shift = 0  # what was added to the positions of those tokens
        self.reused_tokens, self.was_evicted = 0, False

        self._random: np.random.Generator | None = None
        self._uniforms = array("d")

    def uniform(self, ahead: int = 0) -> float:
        """The random number of the next token, or a later one. It stays, if a step is run again."""
        if self._random is None:
            seed = np.random.SeedSequence(self.call.seed.entropy, spawn_key=(self.index,))
            self._random = np.random.default_rng(seed)
        place = len(self.tokens) - self.prompt_length + ahead
        while len(self._uniforms) <= place:
            self._uniforms.append(self._random.random())
        return self._uniforms[place]

    def add(self, token: int, logprobs: dict[int, float] | None) -> None:
        if logprobs is not None:
            self.logprobs[len(self.tokens) - self.prompt_length :] = [logprobs]
        self.tokens.append(token)
        if self.finish_reason(len(self.tokens)):
            self.is_done = True

    def finish_reason(self, length: int) -> str | None:
        """Why it ends when it has this many tokens, if it does."""
        if length > self.prompt_length and self.tokens[length - 1] in self.call.end_tokens:
            return "stop"
        return "length" if length == self.longest else None

    def pick(self, logits: Logits) -> None:
        """Adds the next token, chosen on the host."""
        call, scores = self.call, logits
        if call.sampling.penalises:
            counts = token_counts(self.tokens, self.prompt_length, len(logits))
            scores = call.sampling.penalised(logits, counts)
        if call.logits_processor is not None:
            require_finite(logits)
            new_tokens = self.tokens[self.prompt_length :].tolist()
            scores = _checked(call.logits_processor(new_tokens, scores.copy()), logits)
        token = call.sampling.pick(scores, self.uniform() if call.sampling.temperature else 0)
        wanted = call.logprobs
        self.add(token, None if wanted is None else log_probabilities(logits, token, wanted))

    def fail(self, error: Exception) -> None:
        self.error, self.is_done = error, True


def _checked(result: npt.ArrayLike, logits: Logits) -> Logits:
    if np.shape(result) != logits.shape:
        got = "None" if result is None else f"the shape {np.shape(result)}"
        raise ValueError(
            f"logits_processor returned {got}; expected logits of shape {logits.shape}"
        )
    scores = np.asarray(result, np.float32)
    if not np.isfinite(scores.max()):
        raise ValueError(
            f"the largest logit from logits_processor is {scores.max()}; it must allow a token, "
            "and give none NaN or infinity"
        )
    return scores
