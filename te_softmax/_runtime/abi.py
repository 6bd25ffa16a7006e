"""Calls the C API (csrc/include/te_softmax.h) with torch tensors, through no torch C++ ABI."""

import ctypes
import functools
import struct
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from onnx_ops.runtime import native

_Band = tuple[int, int, bool]  # an _arguments.Band, which is slower to make than a bare tuple

ONNX_TYPES = {
    torch.float32: 1,
    torch.uint8: 2,
    torch.int8: 3,
    torch.uint16: 4,
    torch.int16: 5,
    torch.int32: 6,
    torch.int64: 7,
    torch.bool: 9,
    torch.float16: 10,
    torch.float64: 11,
    torch.uint32: 12,
    torch.uint64: 13,
    torch.complex64: 14,
    torch.complex128: 15,
    torch.bfloat16: 16,
}
_MAX_RANK = 8
_CPU, _CUDA = 1, 2

_TENSOR_BY_RANK = [
    struct.Struct("Pii" + f"{n}q{8 * (_MAX_RANK - n)}x" * 2) for n in range(_MAX_RANK + 1)
]
_ABSENT = bytes(_TENSOR_BY_RANK[0].size)
_CONTEXT = struct.Struct("iiPPPP")
_SOFTMAX_OPTIONS = struct.Struct("qqiiqffq")
_ATTENTION_OPTIONS = struct.Struct("qqiifffi")
_FLAG = struct.Struct("q")
_ATTENTION_TENSORS = (
    *("q", "k", "v", "k_cache", "v_cache", "lengths", "cu_seqlens_q", "cu_seqlens_k"),
    *("mask", "bias", "seed", "out", "log_sum_exp"),
)
_GRADIENTS = ("grad_out", "grad_q", "grad_k", "grad_v", "grad_bias")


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
    # Looking a symbol up in torch's extension module also searches the libraries it needs.
    parallel_for = ctypes.CDLL(torch._C.__file__).torch_parallel_for
    return _CONTEXT.pack(
        _CPU, 0, 0, 0, _address(native.library().ts_torch_parallel_for), _address(parallel_for)
    )


def _call(function: str, tensors: Mapping[str, Tensor | None], options: bytes, run: bool) -> None:
    """With `run` false, only checks the inputs, and only if their sizes are plain numbers.

    Every eager call comes through here, so it is written to be quick.
    """
    device, call = None, b""
    for name, t in tensors.items():
        if t is None:
            call += _ABSENT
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
        if rank > _MAX_RANK:
            raise ValueError(
                f"{name} has {rank} axes; at most {_MAX_RANK} are supported, so merge some of the "
                "leading ones"
            )
        data = t.data_ptr() if run else 0
        if run and not data and t.numel():
            raise ValueError(f"{name} has no memory behind it; was its storage freed?")
        call += _TENSOR_BY_RANK[rank].pack(
            data, ONNX_TYPES.get(t.dtype, -1), rank, *shape, *strides
        )

    assert device is not None
    scratch: _Scratch = [device]
    if not run:
        context = bytes(_CONTEXT.size)
    elif is_cuda:
        stream = torch._C._cuda_getCurrentRawStream(index := device.index)
        context = _CONTEXT.pack(_CUDA, index, stream, _ALLOCATE, 0, id(scratch))
    else:
        context = _cpu_context()
    if status := getattr(native.library(), function)(call + options, context):
        raise scratch[-1] if isinstance(scratch[-1], BaseException) else native.last_error(status)


def _softmax_options(
    band: _Band, heads: int, scale: float, dropout_p: float, seqlens: Tensor | None
) -> bytes:
    left, right, top_left = band
    on_host = seqlens is not None and seqlens.is_cpu
    return _SOFTMAX_OPTIONS.pack(left, right, 0, top_left, heads, scale, dropout_p, on_host)


def softmax(
    tensors: Mapping[str, Tensor | None],
    band: _Band,
    heads: int,
    scale: float,
    dropout_p: float,
    mask_hides: bool,
    run: bool,
) -> None:
    """`tensors` holds TsSoftmax's tensors in order, and likewise below."""
    options = _softmax_options(band, heads, scale, dropout_p, tensors["seqlens"])
    _call("ts_softmax", tensors, options + _FLAG.pack(mask_hides), run)


def softmax_backward(
    tensors: Mapping[str, Tensor | None], band: _Band, heads: int, scale: float, dropout_p: float
) -> None:
    options = _softmax_options(band, heads, scale, dropout_p, tensors["seqlens"])
    _call("ts_softmax_backward", tensors, options, run=True)


def _attention_options(band: _Band, scale: float | None, softcap: float, dropout_p: float) -> bytes:
    left, right, top_left = band
    return _ATTENTION_OPTIONS.pack(
        left, right, 0, top_left, scale or 0.0, softcap, dropout_p, scale is None
    )


def attention(
    tensors: Mapping[str, Tensor | None],
    band: _Band,
    scale: float | None,
    softcap: float,
    dropout_p: float,
    run: bool,
) -> None:
    """`tensors` holds those of TsAttention's that are present."""
    ordered = {name: tensors.get(name) for name in _ATTENTION_TENSORS}
    _call("ts_attention", ordered, _attention_options(band, scale, softcap, dropout_p), run)


def attention_backward(
    tensors: Mapping[str, Tensor | None],
    band: _Band,
    scale: float | None,
    softcap: float,
    dropout_p: float,
) -> None:
    ordered = {name: tensors.get(name) for name in (*_GRADIENTS, *_ATTENTION_TENSORS)}
    options = _attention_options(band, scale, softcap, dropout_p)
    options += _FLAG.pack(torch.are_deterministic_algorithms_enabled())
    _call("ts_attention_backward", ordered, options, run=True)
