"""A way round the dispatcher, which costs more than a small kernel, when nothing is watching."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from te_softmax._registry import KERNELS, library

_PLAIN = (Tensor, torch.nn.Parameter)


def is_unobserved() -> bool:
    """False while anything compiles, traces, transforms or intercepts operators."""
    return not (
        torch.compiler.is_compiling()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._is_torch_function_mode_enabled()
        or torch._C._is_tracing()
        or torch._C._are_functorch_transforms_active()
    )


def bare_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`apply` without the Python around it, which serves only what `is_unobserved` rules out."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]


def refuse_second_derivative(*_: Any) -> None:
    raise NotImplementedError(
        "te_softmax has no second derivatives; use plain PyTorch for that part of the model"
    )


def with_autograd(
    operator: Any,
    backward: Callable[..., Any] = refuse_second_derivative,
    save: Callable[[Any, Sequence[Any], Any], None] | None = None,
) -> Callable[..., Any]:
    """Registers an operator's gradient, and gives back a faster way to call the operator."""
    torch.library.register_autograd(operator, backward, setup_context=save, lib=library)
    kernel, schema = KERNELS[operator], operator._schema
    count = 1 + max(i for i, a in enumerate(schema.arguments) if "Tensor" in str(a.type))

    def forward(ctx: Any, *arguments: Any) -> Any:
        output = kernel(*arguments)
        if save:
            save(ctx, arguments, output)
        return output

    name = schema.name.partition("::")[2].title().replace("_", "")
    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    apply = bare_apply(type(f"Te{name}", (torch.autograd.Function,), methods))

    def call(*arguments: Any) -> Any:
        if not is_unobserved() or arguments[0].is_meta:
            return operator(*arguments)
        learns = False
        for argument in arguments[:count]:
            if argument is None:
                continue
            if type(argument) in _PLAIN and not argument.is_neg():
                learns = learns or argument.requires_grad
            elif isinstance(argument, Tensor):
                return operator(*arguments)
        return apply(*arguments) if learns and torch.is_grad_enabled() else kernel(*arguments)

    return call
