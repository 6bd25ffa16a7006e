"""FlashAttention 4, where the package flash-attn-4 is installed."""

import functools
import importlib
import importlib.util
import os
from typing import Any

import torch
from torch import Tensor

from harness.timing import Forward


@functools.cache
def problem() -> str | None:
    """Why it cannot run here, if so. An install that is there but broken fails its rows."""
    if not (importlib.util.find_spec("flash_attn") and importlib.util.find_spec("flash_attn.cute")):
        return "flash-attn-4 is not installed"
    if torch.cuda.get_device_capability() < (9, 0):
        return "it needs Hopper or a later GPU"
    return None


def say_if_missing() -> None:
    if reason := problem():
        print(f"FlashAttention 4 is left out: {reason}")


def calls(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> dict[str, Forward]:
    """It takes and gives views with the tokens first, and copies none of them."""
    if problem():
        return {}
    os.environ.setdefault("FLASH_ATTENTION_CUTE_DSL_CACHE_ENABLED", "1")
    attend = importlib.import_module("flash_attn.cute").flash_attn_func

    def forward() -> Tensor:
        out, _ = attend(*(t.transpose(1, 2) for t in (q, k, v)), **options)
        return out.transpose(1, 2)

    return {"flash-4": forward}
