"""The types and random inputs of the GPU benchmarks."""

import torch
from torch import Tensor

DEVICE = "cuda"
HALVES = {"fp16": torch.float16, "bf16": torch.bfloat16}


def normal(*shape: int, dtype: torch.dtype = torch.float16) -> Tensor:
    return torch.randn(shape, dtype=dtype, device=DEVICE)
