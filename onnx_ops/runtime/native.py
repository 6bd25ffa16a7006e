"""Finds and loads the native library, whose C API is csrc/include/te_softmax.h."""

import ctypes
import functools
import importlib.metadata
import itertools
from pathlib import Path

_FILE, _CUDA = "libte_softmax.so", 2
_ERRORS: dict[int, type[Exception]] = {1: ValueError, 2: TypeError}


@functools.cache
def library_path() -> str:
    """The shared library, for `SessionOptions.register_custom_ops_library`."""
    places = [Path(__file__).parents[1] / _FILE]
    # In a source checkout the Python files shadow the installed ones, which have the library.
    for installed in importlib.metadata.distributions(name="te-softmax"):
        places.append(Path(str(installed.locate_file(f"onnx_ops/{_FILE}"))))
    for place in places:
        if place.is_file():
            return str(place.resolve())
    raise FileNotFoundError(
        f"{_FILE} is not in {places[0].parent}; build it with `pip install .` in the source folder"
    )


@functools.cache
def library() -> ctypes.CDLL:
    lib = ctypes.CDLL(library_path())
    for name in ("ts_last_error", "ts_cuda_architectures", "ts_cpu_instructions", "ts_kernel_name"):
        getattr(lib, name).restype = ctypes.c_char_p
    lib.ts_kernel_launches.restype = ctypes.c_int64
    lib.ts_cuda_device.argtypes = [ctypes.c_int32, ctypes.c_char_p, ctypes.c_size_t]
    return lib


def last_error(status: int) -> Exception:
    """The exception for a call that has just returned `status`."""
    return _ERRORS.get(status, RuntimeError)(library().ts_last_error().decode())


def cuda_architectures() -> list[str]:
    return str(library().ts_cuda_architectures().decode()).split()


def cpu_instructions() -> str:
    return str(library().ts_cpu_instructions().decode())


def cuda_device(index: int = 0) -> str:
    """The GPU's name. Raises RuntimeError, with the cause, if our kernels cannot run on it."""
    name = ctypes.create_string_buffer(320)
    if status := library().ts_cuda_device(index, name, len(name)):
        raise last_error(status)
    return name.value.decode()


def kernel_launches() -> dict[str, int]:
    """How often this process has launched each kernel. CUDA-graph replays are not counted."""
    lib = library()
    names = itertools.takewhile(bool, map(lib.ts_kernel_name, itertools.count()))
    return {name.decode(): lib.ts_kernel_launches(i) for i, name in enumerate(names)}


class _Context(ctypes.Structure):
    """TsContext"""

    _fields_ = (("device", ctypes.c_int32 * 2), ("pointers", ctypes.c_void_p * 4))


def upload(index: int, stream: int | None, target: int, source: int, size: int) -> None:
    """From pinned memory to a GPU, in turn on the stream."""
    context, places = _Context((_CUDA, index), (stream,)), map(ctypes.c_void_p, (target, source))
    if status := library().ts_copy(*places, ctypes.c_size_t(size), ctypes.byref(context)):
        raise last_error(status)
