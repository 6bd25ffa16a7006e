"""Runs an encoder's batches on CUDA: one upload each, and short ones as CUDA graphs."""

import math
import threading
from collections import OrderedDict
from collections.abc import Callable, Mapping
from itertools import accumulate
from typing import Any

import numpy as np
import numpy.typing as npt
import onnx_ir as ir
import onnxruntime as ort

from onnx_ops.passes import host_part
from onnx_ops.runtime import cuda_driver, sessions
from onnx_ops.runtime.cuda_graph import Copy, Graph, capture
from onnx_ops.runtime.devices import Device
from onnx_ops.runtime.memory import CudaMemory, round_up

Feeds = Mapping[str, npt.NDArray[Any]]
Shapes = tuple[tuple[int, ...], ...]

SHORT = 1024  # the most tokens in a graph, padding included
_MOST_GRAPHS, _ALIGNMENT = 64, 16


class _Replay:
    def __init__(self, memory: CudaMemory, shape: tuple[int, ...]) -> None:
        size = 4 * math.prod(shape)
        with cuda_driver.TURN:
            self.written, self._read = memory.block(size), memory.shared_block(size)
        self.download = self._read.address, self.written.address, size
        self.result = self._read.bytes().view(np.float32).reshape(shape)
        self.graph: Graph | None = None


def _reads_on_the_gpu(session: ort.InferenceSession, model: ir.Model) -> bool:
    """An input of a node on the CPU is copied as it is bound, so a graph would never renew it."""
    if not hasattr(session, "get_input_memory_infos"):  # before ONNX Runtime 1.23
        return False
    places = zip(session.get_inputs(), session.get_input_memory_infos(), strict=True)
    on_the_cpu = {value.name for value, place in places if place.name == "Cpu"}
    readers = (node for x in model.graph.inputs if x.name in on_the_cpu for node in x.consumers())
    return all(node.op_type == "Shape" for node in readers)


class CudaRunner:
    """Thread-safe. `open_session` takes the CUDA provider's options, once `model` has changed."""

    def __init__(
        self,
        model: ir.Model,
        device: Device,
        open_session: Callable[[dict[str, str]], ort.InferenceSession],
        *,
        cuda_graph: bool,
    ) -> None:
        self._host = sessions.open_small_model(host_part.split(model))
        self._host_inputs = [value.name for value in self._host.get_inputs()]
        self._host_outputs = [value.name for value in self._host.get_outputs()]
        self._memory, self._index = CudaMemory(device), device.index
        self._stream, self._cuda_graph = self._memory.stream, cuda_graph
        self.session = open_session({"user_compute_stream": str(self._stream.handle.value)})
        self._inputs = [value.name for value in self.session.get_inputs()]
        self._output = self.session.get_outputs()[0].name
        self._is_all_on_gpu = _reads_on_the_gpu(self.session, model)
        self._lock = threading.Lock()
        self._replays = OrderedDict[Shapes, _Replay | None]()  # None until a shape comes again
        self._size = 0  # of a row's result
        self._largest, self._staged = (0, 0), memoryview(bytearray())

    def run(self, feeds: Feeds) -> npt.NDArray[np.float32]:
        rows, width = feeds["input_ids"].shape
        is_short = self._cuda_graph and self._is_all_on_gpu and rows * width <= SHORT
        given = {**feeds, host_part.LEAST_TOKENS: np.array(rows * width * is_short)}
        found = self._host.run(self._host_outputs, {x: given[x] for x in self._host_inputs})
        given.update(zip(self._host_outputs, found, strict=True))
        arrays = [given[name] for name in self._inputs]
        places = [0, *accumulate(round_up(array.nbytes, _ALIGNMENT) for array in arrays)]
        with self._lock:
            cuda_driver.select(self._index)
            self._make_room(rows, rows * width, places[-1])
            for array, place in zip(arrays, places, strict=False):
                self._staged[place : place + array.nbytes] = array.tobytes()
            replay = self._replay_for(rows, arrays, places) if is_short else None
            if replay is None or replay.graph is None:
                return self._run_now(arrays, places)
            replay.graph.launch()
            replay.graph.wait()
            return replay.result.copy()

    def _make_room(self, rows: int, tokens: int, size: int) -> None:
        # A larger run may move a buffer that ONNX Runtime keeps, from under the older graphs.
        if rows > self._largest[0] or tokens > self._largest[1] or size > len(self._staged):
            self._replays.clear()
            self._largest = max(rows, self._largest[0]), max(tokens, self._largest[1])
        if size > len(self._staged):
            with cuda_driver.TURN:
                self._uploaded = self._memory.block(2 * size)
                pinned = self._memory.shared_block(2 * size)
            self._pinned, self._staged = pinned, pinned.bytes().data.cast("B")

    def _bound(self, arrays: list[npt.NDArray[Any]], places: list[int]) -> ort.IOBinding:
        binding = self.session.io_binding()
        for name, array, place in zip(self._inputs, arrays, places, strict=False):
            address = self._uploaded.address + place
            binding.bind_input(name, "cuda", self._index, array.dtype.type, array.shape, address)
        return binding

    def _upload(self, places: list[int]) -> Copy:
        return self._uploaded.address, self._pinned.address, places[-1]

    def _run_now(self, arrays: list[npt.NDArray[Any]], places: list[int]) -> npt.NDArray[Any]:
        self._stream.copy(*self._upload(places))
        if not self._is_all_on_gpu:
            self._stream.wait()
        binding = self._bound(arrays, places)
        binding.bind_output(self._output)
        self.session.run_with_iobinding(binding)
        (result,) = binding.copy_outputs_to_cpu()
        self._size = result.shape[1]
        return result

    def _replay_for(
        self, rows: int, arrays: list[npt.NDArray[Any]], places: list[int]
    ) -> _Replay | None:
        """A shape gets its graph when it comes again, and the graph runs from the third time on."""
        shapes = tuple(array.shape for array in arrays)
        if shapes not in self._replays:
            self._replays[shapes] = None
            if len(self._replays) > _MOST_GRAPHS:
                self._replays.popitem(last=False)
            return None
        self._replays.move_to_end(shapes)
        if (replay := self._replays[shapes]) and replay.graph:
            return replay
        self._replays[shapes] = new = _Replay(self._memory, shape := (rows, self._size))
        binding = self._bound(arrays, places)
        binding.bind_output(
            self._output, "cuda", self._index, np.float32, shape, new.written.address
        )
        new.graph = capture(self._stream, self.session, binding, self._upload(places), new.download)
        return None
