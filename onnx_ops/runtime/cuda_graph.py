"""A run of ONNX Runtime as a CUDA graph.

ONNX Runtime's own graphs belong to the thread that captured them, and are never freed.
"""

import ctypes
import warnings
from ctypes import byref, c_int, c_size_t, c_void_p

import onnxruntime as ort

from onnx_ops.runtime import cuda_driver, native
from onnx_ops.runtime.cuda_driver import library, release_with, require

Copy = tuple[int, int, int]  # its target, its source and its size
_RELAXED, _NO_TIMING, _COPY_NODE, _MEMORY_TYPE, _ON_THE_HOST, _ON_THE_GPU = 2, 2, 1, 2, 1, 2


class _CopyNode(ctypes.Structure):
    """CUDA_MEMCPY3D"""

    _fields_ = (
        ("source_offsets", c_size_t * 4),
        ("source_type", c_int),
        ("host_source", c_void_p),
        ("device_source", c_void_p),
        ("source_layout", c_size_t * 4),
        ("target", c_size_t * 11),
        ("size", c_size_t),
        ("height_and_depth", c_size_t * 2),
    )

    @property
    def field(self) -> str:
        return "host_source" if self.source_type == _ON_THE_HOST else "device_source"

    def is_upload(self) -> bool:
        found, source = c_int(), c_void_p(getattr(self, self.field))
        library().cuPointerGetAttribute(byref(found), _MEMORY_TYPE, source)
        return found.value != _ON_THE_GPU


class Graph:
    """An upload, a run and any download on the session's stream. Any thread may launch it.

    Capturing runs nothing, and must be followed by a plain run: only that makes ONNX Runtime let go
    of the host memory that it has uploaded from. A session that ends with some may abort.
    """

    def __init__(
        self,
        stream: cuda_driver.Stream,
        session: ort.InferenceSession,
        binding: ort.IOBinding,
        upload: Copy,
        download: Copy | None = None,
    ) -> None:
        driver, graph, options = library(), c_void_p(), ort.RunOptions()
        options.add_run_config_entry("disable_synchronize_execution_providers", "1")
        self._stream, self._handle, self._end = stream, c_void_p(), c_void_p()
        require(driver.cuStreamBeginCapture_v2(stream.handle, _RELAXED))
        try:
            try:
                native.upload(stream.index, stream.handle.value, *upload)
                session.run_with_iobinding(binding, options)
                if download:
                    stream.copy(*download)
            finally:
                status = driver.cuStreamEndCapture(stream.handle, byref(graph))
            require(status)
            self._keep_uploads(graph, but=upload[1])
            require(driver.cuGraphInstantiateWithFlags(byref(self._handle), graph, c_size_t(0)))
        finally:
            if graph:
                driver.cuGraphDestroy(graph)
        release_with(self, stream.index, "cuGraphExecDestroy", self._handle)
        require(driver.cuEventCreate(byref(self._end), _NO_TIMING))
        release_with(self, stream.index, "cuEventDestroy_v2", self._end)

    def launch(self) -> None:
        require(library(waits=False).cuGraphLaunch(self._handle, self._stream.handle))
        require(library(waits=False).cuEventRecord(self._end, self._stream.handle))

    def wait(self) -> None:
        """For its last launch, and not for what was queued after that."""
        require(library().cuEventSynchronize(self._end))

    def _keep_uploads(self, graph: c_void_p, but: int) -> None:
        """Some nodes upload tables of sizes, from memory that the next run reuses."""
        uploads = [
            (node, copy)
            for node, copy in _copies(graph)
            if copy.is_upload() and getattr(copy, copy.field) != but
        ]
        if not uploads:
            return
        size = sum(copy.size for _, copy in uploads)
        self._kept = cuda_driver.Allocation(self._stream.index, size, pinned=True)
        address = self._kept.address
        for node, copy in uploads:
            ctypes.memmove(address, getattr(copy, copy.field), copy.size)
            setattr(copy, copy.field, address)
            require(library().cuGraphMemcpyNodeSetParams(node, byref(copy)))
            address += copy.size


def _copies(graph: c_void_p) -> list[tuple[c_void_p, _CopyNode]]:
    driver, count, kind, found = library(), c_size_t(), c_int(), []
    require(driver.cuGraphGetNodes(graph, None, byref(count)))
    nodes = (c_void_p * count.value)()
    require(driver.cuGraphGetNodes(graph, nodes, byref(count)))
    for node in map(c_void_p, nodes):
        require(driver.cuGraphNodeGetType(node, byref(kind)))
        if kind.value == _COPY_NODE:
            require(driver.cuGraphMemcpyNodeGetParams(node, byref(copy := _CopyNode())))
            found.append((node, copy))
    return found


def capture(
    stream: cuda_driver.Stream, session: ort.InferenceSession, binding: ort.IOBinding, *copies: Copy
) -> Graph | None:
    """Warns if it cannot."""
    try:
        with cuda_driver.TURN:
            return Graph(stream, session, binding, *copies)
    except Exception as error:  # ONNX Runtime's exceptions share no base class
        warnings.warn(
            "a step ran slowly, since its CUDA graph could not be captured. That happens when "
            f"another thread synchronises the GPU meanwhile: {error}",
            stacklevel=1,
        )
        return None
