"""What each `attn_mask_type` means in each release of Transformer Engine.

Where a release's fused and unfused paths disagree, this is the unfused one, which takes any shape.
"""

import contextlib
from typing import NamedTuple

from packaging.version import InvalidVersion, Version

from te_softmax._ops.arguments import CAUSAL, FULL, Band

CAUSAL_TOP_LEFT = Band(right=0, top_left=True)


class Meaning(NamedTuple):
    band: Band
    uses_mask: bool
    mask_is_boolean: bool = False  # whatever is not 0 hides, even in a floating-point mask
    lone_query_sees_all: bool = False


def release(version: str) -> tuple[int, int]:
    expected = "expected a release of Transformer Engine from 1.0 on, as text such as '1.10'"
    if not isinstance(version, str):  # as a number, 1.10 is 1.1
        raise TypeError(f"version is {version!r}; {expected}")
    with contextlib.suppress(InvalidVersion):
        if (parsed := Version(version)).major >= 1:
            return parsed.major, parsed.minor
    raise ValueError(f"version is {version!r}; {expected}")


def mask_types(release: tuple[int, int]) -> dict[str, Meaning]:
    mask_alone = Meaning(FULL, uses_mask=True)
    if release <= (1, 8):
        causal = bottom_right = Meaning(CAUSAL, uses_mask=False)
        padded = padded_bottom_right = Meaning(CAUSAL, uses_mask=True)
    elif release == (1, 9):
        causal = padded = Meaning(CAUSAL_TOP_LEFT, uses_mask=False, lone_query_sees_all=True)
        bottom_right = padded_bottom_right = Meaning(CAUSAL, uses_mask=False)
    else:
        bottom_right = Meaning(CAUSAL, uses_mask=True, mask_is_boolean=True)
        causal = bottom_right._replace(band=CAUSAL_TOP_LEFT, lone_query_sees_all=release == (1, 10))
        padded = padded_bottom_right = mask_alone
    return {
        "no_mask": Meaning(FULL, uses_mask=False),
        "padding": mask_alone,
        "arbitrary": mask_alone,
        "causal": causal,
        "causal_bottom_right": bottom_right,
        "padding_causal": padded,
        "padding_causal_bottom_right": padded_bottom_right,
    }
