"""Chooses a sequence's next token from its logits, on the host. TsNextToken does so on a GPU."""

import copy
import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import numpy.typing as npt

from onnx_ops.generation.checks import real, whole, whole_or_none

Logits = npt.NDArray[np.float32]
_TINY, _LARGEST_PENALTY = math.ulp(0), 1e6


@dataclass(frozen=True)
class Sampling:
    """The penalties, temperature, top-k, top-p and min-p, in that order, as in transformers."""

    temperature: float = 0.0
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0

    def __post_init__(self) -> None:
        greedy, most = "0 (greedy) or a positive number", _LARGEST_PENALTY
        real("temperature", self.temperature, 0, sys.float_info.max, greedy)
        if self.top_k is not None:
            whole("top_k", self.top_k, 1, ", or None for all")
        if self.top_p is not None:
            real("top_p", self.top_p, _TINY, 1, "a probability above 0, or None for all")
        if self.min_p is not None:
            real("min_p", self.min_p, 0, 1, "a number from 0 to 1, or None")
        factor = "a positive factor of at most a million; 1 is no penalty"
        real("repetition_penalty", self.repetition_penalty, 1 / most, most, factor)
        for name in ("presence_penalty", "frequency_penalty"):
            real(name, getattr(self, name), -most, most, "a number, usually from -2 to 2")

    @property
    def penalties(self) -> tuple[float, float, float]:
        return self.repetition_penalty, self.presence_penalty, self.frequency_penalty

    @property
    def penalises(self) -> bool:
        return self.penalties != (1, 0, 0)

    def draw(self, uniform: float) -> tuple[float, float, float, float]:
        """A row of TsNextToken's `draws`."""
        return self.temperature, min(self.top_k or 0, 2**53), self.top_p or 1, uniform

    def penalised(self, logits: Logits, counts: npt.NDArray[np.int32]) -> Logits:
        """`counts` are those of `token_counts`."""
        repetition, presence, frequency = map(np.float32, self.penalties)
        seen, result = np.flatnonzero(counts), logits.copy()
        scores, times = logits[seen], (counts[seen] // 2).astype(np.float32)
        scores = np.where(scores < 0, scores * repetition, scores / repetition)
        result[seen] = scores - (presence + frequency * times) * (times > 0)
        return result

    def pick(self, logits: Logits, uniform: float) -> int:
        best = require_finite(logits)
        if self.temperature == 0:
            return best
        tokens = np.arange(len(logits))
        if self.top_k is not None and self.top_k < len(logits):
            tokens = np.sort(np.argpartition(logits, -self.top_k)[-self.top_k :])
        with np.errstate(over="ignore"):
            weights = np.exp((logits[tokens].astype(np.float64) - logits[best]) / self.temperature)
        if self.top_p is not None and self.top_p < 1:
            tokens, weights = _nucleus(tokens, weights, self.top_p)
        if self.min_p:
            weights[weights < self.min_p] = 0  # the likeliest token weighs 1
        totals = np.cumsum(weights)
        return int(tokens[np.searchsorted(totals, uniform * totals[-1], "right")])


def bad_logit(what: str) -> FloatingPointError:
    return FloatingPointError(
        f"the model gave {what}; if it is float16, export it as float32 or bfloat16"
    )


def require_finite(logits: Logits) -> int:
    """The likeliest token."""
    best = int(logits.argmax())  # the first NaN, if there is one
    if not math.isfinite(logits[best]):
        raise bad_logit(f"a logit of {logits[best]}")
    return best


def token_counts(tokens: Sequence[int], prompt_length: int, size: int) -> npt.NDArray[np.int32]:
    """For each token id, twice the times it was picked, plus 1 if the prompt has it."""
    ids, counts = np.array(tokens, np.intp), np.zeros(size, np.int32)
    counts[ids[:prompt_length]] = 1
    np.add.at(counts, ids[prompt_length:], 2)
    return counts


def log_probabilities(logits: Logits, picked: int, likeliest: int) -> dict[int, float]:
    gaps = logits - logits.max()
    scores, count = gaps - np.log(np.exp(gaps).sum(dtype=np.float64)), min(likeliest, len(logits))
    tokens = np.argpartition(scores, -count)[-count:].tolist() if count else []
    return in_order([(token, float(scores[token])) for token in (picked, *tokens)])


def in_order(pairs: Sequence[Sequence[float]]) -> dict[int, float]:
    """Pairs of a token and its log-probability, with the likeliest first."""
    return {int(token): score for token, score in sorted(pairs, key=lambda p: (-p[1], p[0]))}


def _nucleus(
    tokens: npt.NDArray[np.int64], weights: npt.NDArray[np.float64], top_p: float
) -> tuple[npt.NDArray[np.int64], npt.NDArray[np.float64]]:
    """The fewest likeliest tokens whose probabilities reach `top_p`."""
    total = weights.sum()
    # Tokens below this weight cannot add up to the tail that is cut, so they need no sorting.
    likely = np.flatnonzero(weights >= (1 - top_p) * total / (2 * len(weights)))
    order = likely[np.argsort(-weights[likely], kind="stable")]
    kept = order[: np.searchsorted(np.cumsum(weights[order]), top_p * total) + 1]
    return tokens[kept], weights[kept]


class Sampler:
    """Picks for the sequences of a `Batch`. Each draws from a stream of its own."""

    def __init__(
        self,
        sequences: int,
        temperature: float,
        top_k: int | None,
        top_p: float | None,
        seed: int | None,
    ) -> None:
        self._sampling = Sampling(temperature, top_k, top_p)
        self._streams = np.random.default_rng(whole_or_none("seed", seed, 0)).spawn(sequences)

    def of(self, sequences: slice) -> "Sampler":
        part = copy.copy(self)
        part._streams = self._streams[sequences]
        return part

    def draws(self) -> npt.NDArray[np.float64]:
        """What the GPU needs to make the next choice for every sequence: see TsNextToken."""
        rows = [self._sampling.draw(stream.random()) for stream in self._streams]
        return np.array(rows, np.float64).reshape(-1, 4)

    def __call__(self, sequence: int, logits: Logits) -> int:
        return self._sampling.pick(logits, self._streams[sequence].random())
