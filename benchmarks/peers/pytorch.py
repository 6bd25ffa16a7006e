"""PyTorch's `scaled_dot_product_attention`, held to one back end."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from harness.timing import Forward


def sdpa(backend: SDPBackend, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
    with sdpa_kernel(backend):
        return torch.nn.functional.scaled_dot_product_attention(
            q, k, v, enable_gqa=q.shape[1] != k.shape[1], **options
        )


def flash_and_cudnn(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> dict[str, Forward]:
    return {
        "flash": lambda: sdpa(SDPBackend.FLASH_ATTENTION, q, k, v, **options),
        "cudnn": lambda: sdpa(SDPBackend.CUDNN_ATTENTION, q, k, v, **options),
    }
