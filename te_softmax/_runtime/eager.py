"""A way round the dispatcher, which costs more than a small kernel, when nothing is watching."""

from collections.abc import Callable, Iterable
from operator import itemgetter
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.autograd import forward_ad

from te_softmax._runtime import private
from te_softmax._runtime.registry import Call, Operator, library

_PLAIN = (Tensor, torch.nn.Parameter)


def is_unobserved() -> bool:
    """False while anything compiles, traces, transforms or intercepts operators."""
    return not (
        torch.compiler.is_compiling()
        or private.dispatch_modes()
        or private.has_function_mode()
        or private.is_tracer_on()
        or private.has_transform()
        or private.may_have_tangents()
    )


def is_recording() -> bool:
    return torch.is_grad_enabled() and not torch.is_inference_mode_enabled()


def refuse_second_derivative(*_: Any) -> NoReturn:
    raise NotImplementedError(
        "te_softmax has no second derivatives; use plain PyTorch for that part of the model"
    )


def refuse_unsupported(arguments: Iterable[Any]) -> None:
    """PyTorch would take a tangent for 0 in silence, and fail obscurely on a nested tensor."""
    is_eager, may_have_tangents = not torch.compiler.is_compiling(), private.may_have_tangents()
    for argument in arguments:
        if not isinstance(argument, Tensor):
            continue
        # The compiler refuses those itself, and may not be asked for a layout everywhere.
        if is_eager and (argument.is_nested or argument.layout != torch.strided):
            raise TypeError(
                "te_softmax takes no nested or sparse tensors; for sequences of different lengths, "
                "use packed_attention or packed_softmax"
            )
        if may_have_tangents and forward_ad.unpack_dual(argument).tangent is not None:
            raise NotImplementedError("te_softmax has no forward-mode derivatives; use backward")


def is_transformed() -> bool:
    """True under `torch.func.grad`, `vmap` and their kin."""
    return not torch.compiler.is_compiling() and private.has_transform()


def plain_learners(operator: Operator, call: Call) -> int | None:
    """How many tensors need a gradient, or None if the call must take the dispatcher."""
    if not is_unobserved():
        return None
    learners = 0
    for name in operator.tensors:
        if (t := call[name]) is None:
            continue
        if type(t) not in _PLAIN or not private.has_storage(t):
            return None
        if t.is_meta or t.is_nested or t.is_neg() or private.is_lazy_zeros(t):
            return None
        learners += t.requires_grad
    return learners


def with_autograd(
    operator: Operator,
    backward: Callable[..., Call] = refuse_second_derivative,
    save: Callable[[Any, Call, Any], None] = lambda *_: None,
    differentiable: int = 1,
) -> Callable[[Call], Any]:
    """Registers an operator's gradients, by name, and gives back a faster way to call it.

    `backward` takes the gradients of the first one or two results, which are `differentiable`.
    """
    in_order, body = itemgetter(*operator.names), operator.body

    def setup(ctx: Any, inputs: Any, output: Any) -> None:
        save(ctx, operator.named(inputs), output)

    def differentiate(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        is_unused = grads[0] is None and grads[differentiable - 1] is None
        gradients = {} if is_unused else backward(ctx, *grads[:differentiable])
        return tuple(map(gradients.get, (*operator.names, "")[: len(ctx.needs_input_grad)]))

    def forward(ctx: Any, *arguments: Any) -> Any:
        call = arguments[-1]  # the others are its values, for autograd to see
        output = body(call, True)
        save(ctx, call, output)
        return output

    def function(**methods: Any) -> Any:
        name = "Te" + operator.name.title().replace("_", "")
        static = {key: staticmethod(method) for key, method in methods.items()}
        return type(name, (torch.autograd.Function,), {**static, "generate_vmap_rule": True})

    torch.library.register_autograd(
        operator.overload, differentiate, setup_context=setup, lib=library
    )
    apply = private.bare_apply(function(forward=forward, backward=differentiate))
    # torch.func takes no registered gradient, only a function in this form.
    transformable = function(
        forward=lambda *a: operator.overload(*a), setup_context=setup, backward=differentiate
    )

    def run(call: Call) -> Any:
        if (learners := plain_learners(operator, call)) is None:
            arguments = operator.positional(call)
            refuse_unsupported(arguments)
            return (transformable.apply if is_transformed() else operator.overload)(*arguments)
        if learners and is_recording():
            return apply(*in_order(call), call)
        return body(call, True)

    return run
