"""A way round the dispatcher, which costs more than a small kernel, when nothing is watching."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from te_softmax._runtime.registry import KERNELS, library

_PLAIN = (Tensor, torch.nn.Parameter)


def is_unobserved() -> bool:
    """False while anything compiles, traces, transforms or intercepts operators."""
    return not (
        torch.compiler.is_compiling()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._is_torch_function_mode_enabled()
        or torch._C._is_tracing()
        or torch._C._are_functorch_transforms_active()
        or forward_ad._current_level >= 0
    )


def is_recording() -> bool:
    return torch.is_grad_enabled() and not torch.is_inference_mode_enabled()


def bare_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`apply` without the Python around it, which serves only what `is_unobserved` rules out."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]


def refuse_second_derivative(*_: Any) -> None:
    raise NotImplementedError(
        "te_softmax has no second derivatives; use plain PyTorch for that part of the model"
    )


def refuse_unsupported(arguments: Sequence[Any]) -> None:
    """PyTorch would take a tangent for 0 in silence, and fail obscurely on a nested tensor."""
    for argument in arguments:
        if not isinstance(argument, Tensor):
            continue
        # The compiler refuses those itself, and may not be asked for a layout everywhere.
        if not torch.compiler.is_compiling() and (
            argument.is_nested or argument.layout != torch.strided
        ):
            raise TypeError(
                "te_softmax takes no nested or sparse tensors; for sequences of different lengths, "
                "use packed_attention or packed_softmax"
            )
        if forward_ad._current_level >= 0 and forward_ad.unpack_dual(argument).tangent is not None:
            raise NotImplementedError("te_softmax has no forward-mode derivatives; use backward")


def is_transformed() -> bool:
    """True under `torch.func.grad`, `vmap` and their kin."""
    return not torch.compiler.is_compiling() and torch._C._are_functorch_transforms_active()


def _is_just_memory(t: Tensor) -> bool:
    return (
        type(t) in _PLAIN
        and torch._C._has_storage(t)
        and not (t.is_neg() or t._is_zerotensor() or t.is_nested)
    )


def with_autograd(
    operator: Any,
    backward: Callable[..., Any] = refuse_second_derivative,
    save: Callable[[Any, Sequence[Any], Any], None] = lambda *_: None,
) -> Callable[..., Any]:
    """Registers an operator's gradient, and gives back a faster way to call the operator."""
    torch.library.register_autograd(operator, backward, setup_context=save, lib=library)
    kernel, schema = KERNELS[operator], operator._schema
    count = 1 + max(i for i, a in enumerate(schema.arguments) if "Tensor" in str(a.type))

    def forward(ctx: Any, *arguments: Any) -> Any:
        output = kernel(*arguments)
        save(ctx, arguments, output)
        return output

    def function(**methods: Any) -> Any:
        name = "Te" + schema.name.partition("::")[2].title().replace("_", "")
        static = {key: staticmethod(method) for key, method in methods.items()}
        return type(name, (torch.autograd.Function,), {**static, "generate_vmap_rule": True})

    apply = bare_apply(function(forward=forward, backward=backward))
    # torch.func takes no registered gradient, only a function in this form.
    transformable = function(forward=lambda *a: operator(*a), setup_context=save, backward=backward)

    def dispatch(*arguments: Any) -> Any:
        refuse_unsupported(arguments)
        return transformable.apply(*arguments) if is_transformed() else operator(*arguments)

    def call(*arguments: Any) -> Any:
        if not is_unobserved() or arguments[0].is_meta:
            return dispatch(*arguments)
        learns = False
        for argument in arguments[:count]:
            if argument is None:
                continue
            if _is_just_memory(argument):
                learns = learns or argument.requires_grad
            elif isinstance(argument, Tensor):
                return dispatch(*arguments)
        if learns and is_recording():
            return apply(*arguments)
        return kernel(*arguments)

    return call
