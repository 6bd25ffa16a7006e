"""Calls the C API (csrc/include/te_softmax.h) with torch tensors, through no torch C++ ABI."""

import ctypes
import functools
import struct
from collections.abc import Mapping

import torch
from torch import Tensor

from onnx_ops import native
from te_softmax._arguments import Band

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


class _Scratch:
    """One call's scratch tensors. The caching allocator frees them in stream order."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.tensors: list[Tensor] = []
        self.failure: BaseException | None = None


def _allocate(scratch: _Scratch, size: int) -> int | None:
    try:
        scratch.tensors.append(torch.empty(size, dtype=torch.uint8, device=scratch.device))
    except BaseException as error:  # raised again once the C frames are gone
        scratch.failure = error
        return None
    return scratch.tensors[-1].data_ptr()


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


def _describe(tensors: Mapping[str, Tensor | None], device: torch.device, with_data: bool) -> bytes:
    parts = []
    for name, t in tensors.items():
        if t is None:
            parts.append(_ABSENT)
            continue
        if t.device != device and not (name == "seqlens" and t.is_cpu):
            raise ValueError(
                f"{name} is on {t.device}; move it to {device}, where the other inputs are"
            )
        shape = t.shape
        if len(shape) > _MAX_RANK:
            raise ValueError(
                f"{name} has {len(shape)} axes; at most {_MAX_RANK} are supported, so merge some "
                "of the leading ones"
            )
        dtype, data = ONNX_TYPES.get(t.dtype, -1), t.data_ptr() if with_data else 0
        parts.append(_TENSOR_BY_RANK[len(shape)].pack(data, dtype, len(shape), *shape, *t.stride()))
    return b"".join(parts)


def _call(function: str, tensors: Mapping[str, Tensor | None], options: bytes, run: bool) -> None:
    """With `run` false, only checks the inputs, and only if their sizes are plain numbers."""
    given = [t for t in tensors.values() if t is not None]
    device = given[0].device
    scratch = None
    if not run:
        if not all(type(n) is int for t in given for n in (*t.shape, *t.stride())):
            return
        context = bytes(_CONTEXT.size)
    elif device.type == "cuda":
        scratch = _Scratch(device)
        stream = torch.cuda.current_stream(device.index).cuda_stream
        context = _CONTEXT.pack(_CUDA, device.index, stream, _ALLOCATE, 0, id(scratch))
    else:
        context = _cpu_context()
    if status := getattr(native.library(), function)(
        _describe(tensors, device, run) + options, context
    ):
        raise (scratch and scratch.failure) or native.last_error(status)


def _softmax_options(
    band: Band, heads: int, scale: float, dropout_p: float, seqlens: Tensor | None
) -> bytes:
    on_host = seqlens is not None and seqlens.is_cpu
    return _SOFTMAX_OPTIONS.pack(
        band.left, band.right, 0, band.top_left, heads, scale, dropout_p, on_host
    )


def softmax(
    tensors: Mapping[str, Tensor | None],
    band: Band,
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
    tensors: Mapping[str, Tensor | None], band: Band, heads: int, scale: float, dropout_p: float
) -> None:
    options = _softmax_options(band, heads, scale, dropout_p, tensors["seqlens"])
    _call("ts_softmax_backward", tensors, options, run=True)


def _attention_options(band: Band, scale: float | None, softcap: float, dropout_p: float) -> bytes:
    return _ATTENTION_OPTIONS.pack(
        band.left, band.right, 0, band.top_left, scale or 0.0, softcap, dropout_p, scale is None
    )


def attention(
    tensors: Mapping[str, Tensor | None],
    band: Band,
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
    band: Band,
    scale: float | None,
    softcap: float,
    dropout_p: float,
) -> None:
    ordered = {name: tensors.get(name) for name in (*_GRADIENTS, *_ATTENTION_TENSORS)}
    options = _attention_options(band, scale, softcap, dropout_p)
    options += _FLAG.pack(torch.are_deterministic_algorithms_enabled())
    _call("ts_attention_backward", ordered, options, run=True)
