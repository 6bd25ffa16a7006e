"""Reads a window and packed sequences from the function by which transformers describes a mask.

That function is a nest of closures, which torch.compile cannot look into. So the functions that
build it are wrapped, and their results say what they mean.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor
from transformers import masking_utils

MaskFunction = Callable[..., Any]


class Meaning(NamedTuple):
    """A query sees the keys from `left` before it to `right` after it, in its own sequence.

    None is unbounded. `sequences` is `[batch, tokens]`, and numbers the sequences of each row.
    """

    left: int | None = None
    right: int | None = None
    sequences: Tensor | None = None


class _Described:
    def __init__(self, function: MaskFunction, meaning: Meaning) -> None:
        self.function, self.meaning = function, meaning

    def __call__(self, batch_idx: Any, head_idx: Any, q_idx: Any, kv_idx: Any) -> Any:
        return self.function(batch_idx, head_idx, q_idx, kv_idx)


def meaning_of(function: MaskFunction) -> Meaning | None:
    """None if the function means anything else."""
    if isinstance(function, _Described):
        return function.meaning
    if function is masking_utils.causal_mask_function:
        return Meaning(right=0)
    return Meaning() if function is masking_utils.bidirectional_mask_function else None


def _nearer(one: int | None, other: int | None) -> int | None:
    return other if one is None else one if other is None else min(one, other)


def _all_of(*functions: MaskFunction) -> Meaning | None:
    left, right, sequences = None, None, None
    for function in functions:
        part = meaning_of(function)
        if part is None or (sequences is not None and part.sequences is not None):
            return None
        left, right = _nearer(left, part.left), _nearer(right, part.right)
        sequences = sequences if part.sequences is None else part.sequences
    return Meaning(left, right, sequences)


# Each takes the arguments of the function of that name.
_MEANINGS: dict[str, Callable[..., Meaning | None]] = {
    "and_masks": _all_of,
    "sliding_window_overlay": lambda sliding_window: Meaning(left=sliding_window - 1),
    "sliding_window_bidirectional_overlay": lambda sliding_window: Meaning(
        sliding_window, sliding_window
    ),
    "packed_sequence_mask_function": lambda packed_sequence_mask: Meaning(
        sequences=packed_sequence_mask
    ),
    # Within a sequence the positions rise by one, so they are as far apart as their tokens.
    "remap_positions_for_packed_sequence": lambda mask_function, position_ids: meaning_of(
        mask_function
    ),
}


def _describing(
    build: Callable[..., MaskFunction], read: Callable[..., Meaning | None]
) -> Callable[..., MaskFunction]:
    @functools.wraps(build)
    def wrapper(*arguments: Any, **keywords: Any) -> MaskFunction:
        function, meaning = build(*arguments, **keywords), read(*arguments, **keywords)
        return function if meaning is None else _Described(function, meaning)

    return wrapper


@functools.cache
def watch() -> None:
    """A function that this version of transformers lacks leaves its masks dense."""
    for name, read in _MEANINGS.items():
        if hasattr(masking_utils, name):
            setattr(masking_utils, name, _describing(getattr(masking_utils, name), read))
