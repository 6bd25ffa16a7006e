"""The `te_softmax_ops` namespace. Transformer Engine already owns `torch.ops.te_softmax`."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from onnx_ops.ops import schema

NAMESPACE = "te_softmax_ops"
library = torch.library.Library(NAMESPACE, "DEF")

Call = dict[str, Any]  # an operator's arguments, by their names in onnx_ops.ops

_TABLE_NAMES = {"left": "window_left", "right": "window_right"}
_ONNX_ONLY = ("perm", "default_scale")  # torch has strides, and a scale of None


def _kinds(arguments: str) -> dict[str, str]:
    pairs = (argument.partition("=")[0].split() for argument in arguments.split(", "))
    return {_TABLE_NAMES.get(name, name): kind for kind, name in pairs}


def defaults_of(*operators: schema.Operator, **own: Any) -> Call:
    arguments = [a for op in operators for a in op.arguments if a.name not in _ONNX_ONLY]
    return {a.name: getattr(a, "default", None) for a in arguments} | own


def added_since(released: str, *operators: schema.Operator) -> str:
    """The end of a schema: the table's other arguments, with defaults for older saved programs."""
    return "".join(
        f", {'Tensor?' if default is None else type(default).__name__} {name}={default}"
        for name, default in defaults_of(*operators).items()
        if name not in _kinds(released)
    )


class Operator:
    """A registered operator that takes a `Call`, where torch takes arguments by position.

    `body(call, run)` is both the kernel and, with `run` false, the shape function for tracing. It
    goes through `Library` because `torch.library.custom_op` adds some 16 microseconds to each call.
    """

    def __init__(self, signature: str, defaults: Call, body: Callable[[Call, bool], Any]) -> None:
        tags = (torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides)
        self.name, self.defaults, self.body = library.define(signature, tags=tags), defaults, body
        self.overload = getattr(getattr(torch.ops, NAMESPACE), self.name).default
        kinds = _kinds(signature.partition("(")[2].rpartition(") ->")[0])
        self.names = tuple(kinds)
        self.tensors = tuple(name for name in kinds if "Tensor" in kinds[name])
        self.options = tuple(name for name in kinds if name not in self.tensors)
        for device in ("CPU", "CUDA"):
            library.impl(self.name, lambda *given: body(self.named(given), True), device)
        torch.library.register_fake(
            self.overload, lambda *given: body(self.named(given), False), lib=library
        )

    def __call__(self, call: Call) -> Any:
        return self.overload(*self.positional(call))

    def positional(self, call: Call) -> list[Any]:
        return [call[name] for name in self.names]

    def named(self, arguments: Sequence[Any]) -> Call:
        """The dispatcher leaves out the last arguments if they have their defaults."""
        call = self.defaults.copy()
        call.update(zip(self.names, arguments, strict=False))
        return call

    def save(self, ctx: Any, call: Call) -> None:
        """For a backward operator: keeps those of its arguments that the forward pass knows."""
        ctx.save_for_backward(*map(call.get, self.tensors))
        ctx.options = tuple(map(call.get, self.options))

    def saved(self, ctx: Any) -> Call:
        values = (*ctx.saved_tensors, *ctx.options)
        return dict(zip(self.tensors + self.options, values, strict=False))

    def learns(self, ctx: Any, name: str) -> bool:
        place = self.names.index(name)
        return place < len(ctx.needs_input_grad) and ctx.needs_input_grad[place]


def define(signature: str, defaults: Call) -> Callable[[Callable[[Call, bool], Any]], Operator]:
    return functools.partial(Operator, signature, defaults)


def has_kernels(tensor: torch.Tensor) -> bool:
    return tensor.is_cuda or tensor.is_cpu or tensor.is_meta


def draw_seed(device: torch.device, shard: int = 0) -> torch.Tensor:
    """Drawn on the device by torch's generator, so it follows `torch.manual_seed`, is restored by
    activation checkpointing and is fresh at each CUDA-graph replay. Shards of one tensor get
    different seeds from generators in the same state."""
    seed = torch.randint(2**62, (1,), device=device)
    return seed + (shard << 40) if shard else seed
