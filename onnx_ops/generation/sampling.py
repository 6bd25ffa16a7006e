"""Chooses each sequence's next token from its logits."""

import copy
import math
import numbers

import numpy as np
import numpy.typing as npt

from onnx_ops.generation.checks import whole


def _number(value: object) -> float:
    """NaN, which is in no range, for what is not a number."""
    return float(value) if isinstance(value, numbers.Real) else math.nan


class Sampler:
    """Temperature, then top-k, then top-p, in transformers' order. Temperature 0 is greedy.

    Each sequence draws from its own stream, so its text does not depend on when others end.
    """

    def __init__(
        self,
        sequences: int,
        temperature: float,
        top_k: int | None,
        top_p: float | None,
        seed: int | None,
    ) -> None:
        if not 0 <= _number(temperature) < math.inf:
            raise ValueError(
                f"temperature is {temperature!r}; expected 0 (greedy) or a positive number"
            )
        if top_k is not None:
            whole("top_k", top_k, 1, ", or None for all")
        if top_p is not None and not 0 < _number(top_p) <= 1:
            raise ValueError(f"top_p is {top_p!r}; expected a probability above 0, or None for all")
        if seed is not None:
            whole("seed", seed, 0, ", or None")
        self._temperature, self._top_k, self._top_p = temperature, top_k, top_p
        self._streams = np.random.default_rng(seed).spawn(sequences)

    def of(self, sequences: slice) -> "Sampler":
        part = copy.copy(self)
        part._streams = self._streams[sequences]
        return part

    def draws(self) -> npt.NDArray[np.float64]:
        """What the GPU needs to make the next choice for every sequence: see TsNextToken."""
        draws = np.zeros((len(self._streams), 4))
        if self._temperature > 0:
            draws[:, :3] = self._temperature, min(self._top_k or 0, 2**53), self._top_p or 1
            draws[:, 3] = [stream.random() for stream in self._streams]
        return draws

    def __call__(self, sequence: int, logits: npt.NDArray[np.float32]) -> int:
        best = int(logits.argmax())  # the first NaN, if there is one
        if not math.isfinite(logits[best]):
            raise FloatingPointError(
                f"the model gave a logit of {logits[best]}; if it is float16, export it as "
                "float32 or bfloat16"
            )
        if self._temperature == 0:
            return best
        tokens = np.arange(len(logits))
        if self._top_k is not None and self._top_k < len(logits):
            tokens = np.sort(np.argpartition(logits, -self._top_k)[-self._top_k :])
        with np.errstate(over="ignore"):
            weights = np.exp((logits[tokens].astype(np.float64) - logits[best]) / self._temperature)
        if self._top_p is not None and self._top_p < 1:
            tokens, weights = _nucleus(tokens, weights, self._top_p)
        totals = np.cumsum(weights)
        draw = self._streams[sequence].random() * totals[-1]
        return int(tokens[np.searchsorted(totals, draw, "right")])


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
