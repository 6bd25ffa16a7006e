"""Calls the C API (csrc/include/te_softmax.h) with torch tensors, through no torch C++ ABI."""

import ctypes
import functools
import warnings
from typing import Any

import torch
from onnx_ir import DataType
from onnx_ir.tensor_adapters import to_torch_dtype

from onnx_ops.runtime import native
from te_softmax._runtime import private
from te_softmax._runtime.registry import Call
from te_softmax._runtime.structs import CONTEXT, MAX_RANK, TENSOR_BY_RANK, Layout

# The element types that the core can name, which end with bfloat16.
_NAMED = [t for t in DataType if DataType.FLOAT <= t <= DataType.BFLOAT16 and t != DataType.STRING]
ONNX_TYPES = {to_torch_dtype(t): t.value for t in _NAMED}
_CPU, _CUDA = 1, 2

# One call's device, then its scratch tensors, which the caching allocator frees in stream order.
_Scratch = list[Any]


def _allocate(scratch: _Scratch, size: int) -> int | None:
    try:
        scratch.append(torch.empty(size, dtype=torch.uint8, device=scratch[0]))
    except BaseException as error:  # raised again once the C frames are gone
        scratch.append(error)
        return None
    return scratch[-1].data_ptr()


_allocate_callback = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_size_t)(_allocate)


def _address(function: object) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0  # type: ignore[arg-type]


_ALLOCATE = _address(_allocate_callback)


@functools.cache
def _cpu_context() -> bytes:
    try:
        # Looking a symbol up in torch's extension module also searches the libraries it needs.
        parallel_for = ctypes.CDLL(str(private.extension_file)).torch_parallel_for
    except (OSError, AttributeError):
        warnings.warn("torch's threads were not found, so te_softmax uses one", stacklevel=1)
        return CONTEXT.pack(_CPU, 0, 0, 0, 0, 0)
    return CONTEXT.pack(
        _CPU, 0, 0, 0, _address(native.library().ts_torch_parallel_for), _address(parallel_for)
    )


def launch(function: str, layout: Layout, call: Call, run: bool = True) -> None:
    """With `run` false, only checks the inputs, and only if their sizes are plain numbers.

    Every eager call comes through here, so it is written to be quick.
    """
    device, values = None, list(layout.pick(call))
    for place, name in layout.tensors:
        if (t := values[place]) is None:
            values[place] = b""
            continue
        shape, strides = t.shape, t.stride()
        if not run and not all(type(n) is int for n in (*shape, *strides)):
            return
        rank = len(strides)
        if device is None:
            device, is_cuda = t.device, t.is_cuda
        elif t.device != device and not (name == "seqlens" and t.is_cpu):
            raise ValueError(
                f"{name} is on {t.device}; move it to {device}, where the other inputs are"
            )
        if rank > MAX_RANK:
            raise ValueError(
                f"{name} has {rank} axes; at most {MAX_RANK} are supported, so merge some of the "
                "leading ones"
            )
        data = t.data_ptr() if run else 0
        if run and not data and t.numel():
            raise ValueError(f"{name} has no memory behind it; was its storage freed?")
        values[place] = TENSOR_BY_RANK[rank].pack(
            data, ONNX_TYPES.get(t.dtype, -1), rank, *shape, *strides
        )

    assert device is not None
    scratch: _Scratch = [device]
    if not run:
        context = bytes(CONTEXT.size)
    elif is_cuda:
        stream = private.current_stream(index := device.index)
        context = CONTEXT.pack(_CUDA, index, stream, _ALLOCATE, 0, id(scratch))
    else:
        context = _cpu_context()
    if status := getattr(native.library(), function)(layout.pack(*values), context):
        raise scratch[-1] if isinstance(scratch[-1], BaseException) else native.last_error(status)
