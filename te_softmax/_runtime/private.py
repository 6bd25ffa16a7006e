"""Every private, experimental or deprecated name of torch's that we use.

Any of them may vanish. Each then has a stand-in, or fails with a clear error when it is called.
"""

import contextlib
import pkgutil
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import torch
from torch.autograd import forward_ad

_lost: list[Any] = []  # what stands in for each name that is gone


def _find(name: str, fallback: Callable[..., Any] | None = None) -> Any:
    def refuse(*_: Any, **__: Any) -> NoReturn:
        raise RuntimeError(
            f"this needs {name.replace(':', '.')}, which torch {torch.__version__} lacks; "
            "upgrade te-softmax, or use an older torch"
        )

    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        _lost.append(fallback or refuse)
        return _lost[-1]


def has(*found: Any) -> bool:
    """Whether torch still has all of these."""
    return not any(one in _lost for one in found)


# With these stand-ins every call takes the dispatcher, which is slower and always right.
is_tracing = _find("torch.jit:is_tracing", lambda: False)
is_tracer_on = _find("torch._C:_is_tracing", lambda: True)
dispatch_modes = _find("torch._C:_len_torch_dispatch_stack", lambda: 1)
has_function_mode = _find("torch._C:_is_torch_function_mode_enabled", lambda: True)
has_transform = _find("torch._C:_are_functorch_transforms_active", lambda: not is_tracing())
has_storage = _find("torch._C:_has_storage", lambda _: False)
is_lazy_zeros = _find("torch:Tensor._is_zerotensor", lambda _: True)


def may_have_tangents() -> bool:
    return getattr(forward_ad, "_current_level", 0) >= 0


def bare_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`apply` without the Python around it, which serves only transforms."""
    bare = getattr(super(torch.autograd.Function, function), "apply", None)
    return bare or vars(torch.autograd.Function)["apply"].__get__(None, function)


current_stream = _find(
    "torch._C:_cuda_getCurrentRawStream", lambda index: torch.cuda.current_stream(index).cuda_stream
)
extension_file = _find("torch._C:__file__")

guard_or_false = _find("torch.fx.experimental.symbolic_shapes:guard_or_false", bool)
statically_known_true = _find("torch.fx.experimental.symbolic_shapes:statically_known_true", bool)
tree_leaves = _find("torch.utils._pytree:tree_leaves")
tree_map_only = _find("torch.utils._pytree:tree_map_only")

# Without these a transformers model's mask is stored even if nothing reads it.
make_wrapper_subclass = _find("torch:Tensor._make_wrapper_subclass")
no_torch_function = _find("torch._C:_disabled_torch_function_impl")
HAS_LAZY_TENSORS = has(make_wrapper_subclass, no_torch_function, tree_map_only)


def may_have_changed(tensor: torch.Tensor) -> bool:
    return bool(getattr(tensor, "_version", True))


register_symbolic = _find("torch.onnx:register_custom_op_symbolic")
is_none = _find("torch.onnx.symbolic_helper:_is_none")
parse_argument = _find("torch.onnx.symbolic_helper:_parse_arg")
get_value_trace = _find("torch._C:_get_value_trace")
set_value_trace = _find("torch._C:_set_value_trace")
HAS_TORCHSCRIPT_EXPORTER = has(
    is_tracing, register_symbolic, is_none, parse_argument, get_value_trace, set_value_trace
)


@contextlib.contextmanager
def without_exporter_log() -> Iterator[None]:
    """When it fails, that exporter prints its whole graph to standard output, from C++."""
    with contextlib.ExitStack() as undo:
        if log := getattr(torch._C, "_jit_onnx_log", None):
            undo.callback(setattr, torch._C, "_jit_onnx_log", log)
            vars(torch._C)["_jit_onnx_log"] = lambda *_: None
        yield


# Without this `te_softmax.export` still works, but plain `torch.onnx.export` knows none of our ops.
register_translation = _find("torch.onnx._internal.exporter._torchlib._torchlib_registry:onnx_impl")


def dynamo_tracer() -> Any:
    """What collects the dynamo exporter's nodes, as `nodes`, for its `opset`."""
    tracer = _find("torch.onnx._internal.exporter._core:current_tracer")
    return tracer if has(tracer) else tracer()
