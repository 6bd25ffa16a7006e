"""The `te_softmax_ops` namespace. Transformer Engine already owns `torch.ops.te_softmax`."""

import functools
from collections.abc import Callable
from typing import Any

import torch

NAMESPACE = "te_softmax_ops"
KERNEL_DEVICES = ("cpu", "cuda")
library = torch.library.Library(NAMESPACE, "DEF")
KERNELS: dict[Any, Callable[..., Any]] = {}  # what each operator runs on those devices


def define(schema: str) -> Callable[[Callable[..., Any]], Any]:
    """Registers `body(run, *arguments)` and gives back the operator.

    The body is both the kernel and, with `run` false, the shape function for tracing. It goes
    through `Library` because `torch.library.custom_op` adds some 16 microseconds to each call.
    """

    def register(body: Callable[..., Any]) -> Any:
        name = library.define(
            schema, tags=(torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides)
        )
        operator = getattr(getattr(torch.ops, NAMESPACE), name).default
        KERNELS[operator] = functools.partial(body, True)
        for device in KERNEL_DEVICES:
            library.impl(name, KERNELS[operator], device.upper())
        torch.library.register_fake(
            f"{NAMESPACE}::{name}", functools.partial(body, False), lib=library
        )
        return operator

    return register


def has_kernels(tensor: torch.Tensor) -> bool:
    return tensor.is_cuda or tensor.is_cpu or tensor.is_meta


def draw_seed(device: torch.device, shard: int = 0) -> torch.Tensor:
    """Drawn on the device by torch's generator, so it follows `torch.manual_seed`, is restored by
    activation checkpointing and is fresh at each CUDA-graph replay. Shards of one tensor get
    different seeds from generators in the same state."""
    seed = torch.randint(2**62, (1,), device=device)
    return seed + (shard << 40) if shard else seed
