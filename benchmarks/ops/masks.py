"""The sparse masks that are measured, each as a rule and as a dense tensor."""

import random

import torch
from torch import Tensor

from harness import tensors
from peers.flex import Rule

BLOCK = 128


def documents(batch: int, length: int, median: int) -> Rule:
    """Causal within each of the documents that fill a row. Their lengths are log-normal."""
    draw, starts = random.Random(0), torch.zeros(batch * length, dtype=torch.int32)
    start = 0
    while start < len(starts):
        starts[start] = 1
        start += 1 + round(median * draw.lognormvariate(0, 1))
    ids = starts.cumsum(0, dtype=torch.int32).view(batch, length).to(tensors.DEVICE)
    return lambda b, h, i, j: (ids[b, i] == ids[b, j]) & (j <= i)


def window(batch: int, length: int, keys: int) -> Rule:
    return lambda b, h, i, j: (j <= i) & (i - j < keys)


def blocks(batch: int, length: int, pattern: str) -> Rule:
    """Whole blocks of FlexAttention's own size, so that it wastes no work."""
    count = length // BLOCK
    row, column = torch.arange(count)[:, None], torch.arange(count)
    chance = torch.rand(count, count, generator=torch.Generator().manual_seed(0))
    table = {
        # As in BigBird: neighbours, global blocks and three random ones a row. Not causal.
        "global": ((row - column).abs() <= 1) | (row == 0) | (column == 0) | (chance < 3 / count),
        # As in Phi-3-small: the last 1024 keys, and every eighth block.
        "strided": (row - column < 8) | (column % 8 == 7),
        # As when blocks are selected by their scores: the first, the last and a fifth of the rest.
        "selected": (column == 0) | (row == column) | (chance < 0.2),
    }[pattern].to(tensors.DEVICE)
    if pattern == "global":
        return lambda b, h, i, j: table[i // BLOCK, j // BLOCK]
    return lambda b, h, i, j: table[i // BLOCK, j // BLOCK] & (j <= i)


def dense(rule: Rule, batch: int, length: int) -> Tensor:
    """`[batch, 1, length, length]`, with memory for every element."""
    b, j = (torch.arange(n, dtype=torch.int32, device=tensors.DEVICE) for n in (batch, length))
    mask = rule(b[:, None, None, None], b.new_zeros(()), j[:, None], j)
    return mask.expand(batch, 1, length, length).contiguous()
