"""The NVIDIA driver, for what ONNX Runtime has no call for: memory and a stream."""

import collections
import contextlib
import ctypes
import functools
import os
import threading
import weakref
from ctypes import byref, c_size_t, c_void_p

_OUT_OF_MEMORY, _NON_BLOCKING = 2, 1
# A session may outlive its owner for a moment, so its stream is used again and never destroyed.
_SPARE_STREAMS: dict[int, list[c_void_p]] = collections.defaultdict(list)

# Held to capture a graph, and for what would break a capture by synchronising the whole GPU.
TURN = threading.RLock()


def _after_fork() -> None:
    global TURN
    TURN = threading.RLock()


os.register_at_fork(after_in_child=_after_fork)


@functools.cache
def library(*, waits: bool = True) -> ctypes.CDLL:
    """A call that does not wait keeps Python's lock, which is slow to get back among threads."""
    return (ctypes.CDLL if waits else ctypes.PyDLL)("libcuda.so.1")


def require(status: int) -> None:
    if status:
        text = ctypes.c_char_p(b"unknown error")
        library().cuGetErrorString(status, byref(text))
        kind = MemoryError if status == _OUT_OF_MEMORY else RuntimeError
        raise kind(f"the NVIDIA driver fails with error {status}: {(text.value or b'').decode()}")


def gpu_count() -> int:
    """Makes no context. The count stays 0 if the driver is missing or does not start."""
    count = ctypes.c_int(0)
    with contextlib.suppress(OSError):
        if library().cuInit(0) == 0:
            library().cuDeviceGetCount(byref(count))
    return count.value


@functools.cache
def _context(index: int) -> c_void_p:
    context = c_void_p()
    require(library().cuDevicePrimaryCtxRetain(byref(context), index))
    return context


def select(index: int) -> None:
    """Makes a GPU this thread's current one, as a run on it does.

    Memory and copies go to whichever is current. In a new thread that is GPU 0, which would get a
    context of some hundred megabytes.
    """
    library(waits=False).cuCtxSetCurrent(_context(index))


def release_with(owner: object, index: int, function: str, handle: c_void_p) -> None:
    """In whichever thread drops the owner, whose current GPU must stay as it is."""

    def release() -> None:
        if library().cuCtxPushCurrent_v2(_context(index)) == 0:
            getattr(library(), function)(handle)
            library().cuCtxPopCurrent_v2(byref(c_void_p()))

    weakref.finalize(owner, release).atexit = False


def free_bytes(index: int) -> int:
    select(index)
    free = c_size_t()
    require(library().cuMemGetInfo_v2(byref(free), byref(c_size_t())))
    return free.value


class Allocation:
    """Memory on a GPU, or `pinned` memory of the host, which a GPU reaches at the same address."""

    def __init__(self, index: int, size: int, *, pinned: bool = False) -> None:
        select(index)
        pointer, driver = c_void_p(), library()
        allocate = driver.cuMemAllocHost_v2 if pinned else driver.cuMemAlloc_v2
        require(allocate(byref(pointer), c_size_t(size)))
        release_with(self, index, "cuMemFreeHost" if pinned else "cuMemFree_v2", pointer)
        self.address = pointer.value or 0


class Stream:
    def __init__(self, index: int) -> None:
        select(index)
        self.index = index
        try:
            self.handle = _SPARE_STREAMS[index].pop()
        except IndexError:
            self.handle = c_void_p()
            require(library().cuStreamCreate(byref(self.handle), _NON_BLOCKING))
        weakref.finalize(self, _SPARE_STREAMS[index].append, self.handle)

    def copy(self, target: int, source: int, size: int) -> None:
        places = c_void_p(target), c_void_p(source)
        require(library().cuMemcpyAsync(*places, c_size_t(size), self.handle))

    def wait(self) -> None:
        require(library().cuStreamSynchronize(self.handle))
