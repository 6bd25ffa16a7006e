"""The NVIDIA driver, for what ONNX Runtime has no call for: memory, a stream, and graphs.

ONNX Runtime's own CUDA graphs belong to the thread that captured them, and are never freed.
"""

import collections
import contextlib
import ctypes
import functools
import os
import threading
import warnings
import weakref
from collections.abc import Callable
from ctypes import byref, c_size_t, c_void_p

_OUT_OF_MEMORY, _NON_BLOCKING, _RELAXED, _HOST_NODE, _NO_TIMING = 2, 1, 2, 3, 2
# A session may outlive its owner for a moment, so its stream is used again and never destroyed.
_SPARE_STREAMS: dict[int, list[c_void_p]] = collections.defaultdict(list)

# Held to capture a graph, and for what would break a capture by synchronising the whole GPU.
TURN = threading.RLock()


def _after_fork() -> None:
    global TURN
    TURN = threading.RLock()


os.register_at_fork(after_in_child=_after_fork)


@functools.cache
def _driver(*, waits: bool = True) -> ctypes.CDLL:
    """A call that does not wait keeps Python's lock, which is slow to get back among threads."""
    return (ctypes.CDLL if waits else ctypes.PyDLL)("libcuda.so.1")


def _require(status: int) -> None:
    if status:
        text = ctypes.c_char_p(b"unknown error")
        _driver().cuGetErrorString(status, byref(text))
        kind = MemoryError if status == _OUT_OF_MEMORY else RuntimeError
        raise kind(f"the NVIDIA driver fails with error {status}: {(text.value or b'').decode()}")


def gpu_count() -> int:
    """Makes no context. The count stays 0 if the driver is missing or does not start."""
    count = ctypes.c_int(0)
    with contextlib.suppress(OSError):
        if _driver().cuInit(0) == 0:
            _driver().cuDeviceGetCount(byref(count))
    return count.value


@functools.cache
def _context(index: int) -> c_void_p:
    context = c_void_p()
    _require(_driver().cuDevicePrimaryCtxRetain(byref(context), index))
    return context


def select(index: int) -> None:
    """Makes a GPU this thread's current one, as a run on it does.

    Memory and copies go to whichever is current. In a new thread that is GPU 0, which would get a
    context of some hundred megabytes.
    """
    _driver(waits=False).cuCtxSetCurrent(_context(index))


def _release_with(owner: object, index: int, function: str, handle: c_void_p) -> None:
    """In whichever thread drops the owner, whose current GPU must stay as it is."""

    def release() -> None:
        if _driver().cuCtxPushCurrent_v2(_context(index)) == 0:
            getattr(_driver(), function)(handle)
            _driver().cuCtxPopCurrent_v2(byref(c_void_p()))

    weakref.finalize(owner, release).atexit = False


def free_bytes(index: int) -> int:
    select(index)
    free = c_size_t()
    _require(_driver().cuMemGetInfo_v2(byref(free), byref(c_size_t())))
    return free.value


class Allocation:
    """Memory on a GPU, or `pinned` memory of the host, which a GPU reaches at the same address."""

    def __init__(self, index: int, size: int, *, pinned: bool = False) -> None:
        select(index)
        pointer, driver = c_void_p(), _driver()
        allocate = driver.cuMemAllocHost_v2 if pinned else driver.cuMemAlloc_v2
        _require(allocate(byref(pointer), c_size_t(size)))
        _release_with(self, index, "cuMemFreeHost" if pinned else "cuMemFree_v2", pointer)
        self.address = pointer.value or 0


class Stream:
    def __init__(self, index: int) -> None:
        select(index)
        self.index = index
        try:
            self.handle = _SPARE_STREAMS[index].pop()
        except IndexError:
            self.handle = c_void_p()
            _require(_driver().cuStreamCreate(byref(self.handle), _NON_BLOCKING))
        weakref.finalize(self, _SPARE_STREAMS[index].append, self.handle)

    def copy(self, target: int, source: int, size: int) -> None:
        places = c_void_p(target), c_void_p(source)
        _require(_driver().cuMemcpyAsync(*places, c_size_t(size), self.handle))

    def wait(self) -> None:
        _require(_driver().cuStreamSynchronize(self.handle))


class Graph:
    """What `enqueue` puts on a stream, captured and not yet run. Any thread may launch it."""

    def __init__(self, stream: Stream, enqueue: Callable[[], None]) -> None:
        driver, graph = _driver(), c_void_p()
        self._stream, self._handle, self._end = stream, c_void_p(), c_void_p()
        _require(driver.cuStreamBeginCapture_v2(stream.handle, _RELAXED))
        try:
            try:
                enqueue()
            finally:
                status = driver.cuStreamEndCapture(stream.handle, byref(graph))
            _require(status)
            _drop_host_nodes(graph)
            _require(driver.cuGraphInstantiateWithFlags(byref(self._handle), graph, c_size_t(0)))
        finally:
            if graph:
                driver.cuGraphDestroy(graph)
        _release_with(self, stream.index, "cuGraphExecDestroy", self._handle)
        _require(driver.cuEventCreate(byref(self._end), _NO_TIMING))
        _release_with(self, stream.index, "cuEventDestroy_v2", self._end)

    def launch(self) -> None:
        _require(_driver(waits=False).cuGraphLaunch(self._handle, self._stream.handle))
        _require(_driver(waits=False).cuEventRecord(self._end, self._stream.handle))

    def wait(self) -> None:
        """For its last launch, and not for what was queued after that."""
        _require(_driver().cuEventSynchronize(self._end))


def capture(stream: Stream, enqueue: Callable[[], None]) -> Graph | None:
    """Warns if it cannot."""
    try:
        with TURN:
            return Graph(stream, enqueue)
    except Exception as error:  # ONNX Runtime's exceptions share no base class
        warnings.warn(
            "a step ran slowly, since its CUDA graph could not be captured. That happens when "
            f"another thread synchronises the GPU meanwhile: {error}",
            stacklevel=1,
        )
        return None


def _drop_host_nodes(graph: c_void_p) -> None:
    """ONNX Runtime ends a run by freeing what it uploaded from, which each replay reads again."""
    driver, count, kind = _driver(), c_size_t(), ctypes.c_int()
    _require(driver.cuGraphGetNodes(graph, None, byref(count)))
    nodes = (c_void_p * count.value)()
    _require(driver.cuGraphGetNodes(graph, nodes, byref(count)))
    for node in map(c_void_p, nodes):
        _require(driver.cuGraphNodeGetType(node, byref(kind)))
        if kind.value == _HOST_NODE:
            _require(driver.cuGraphDestroyNode(node))
