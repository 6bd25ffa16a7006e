"""The small tensors of one step, in one block of memory that a single copy uploads."""

import math
from typing import Any

import numpy as np
import numpy.typing as npt
import onnxruntime as ort

from onnx_ops.generation.scheduler import Step
from onnx_ops.passes.decode_step import CONTROLS, DRAWS, LOGPROBS, NEXT_TOKEN
from onnx_ops.passes.paging import LAST_TOKENS, OFFSETS, table_name
from onnx_ops.runtime.cuda_graph import Copy, Graph
from onnx_ops.runtime.devices import Device
from onnx_ops.runtime.memory import Memory, round_up

MOST_LOGPROBS = 20  # TS_MAX_LOGPROBS
_ALIGNMENT = 16


class Frame:
    """Serves steps of up to `tokens` tokens and `rows` sequences, with tables `width` pages wide.

    A GPU that `picks` writes the tokens straight into the host's block. Otherwise nothing is
    uploaded here, and ONNX Runtime is given the host's block.
    """

    def __init__(
        self,
        memory: Memory,
        device: Device,
        tokens: int,
        rows: int,
        width: int,
        pools: int,
        *,
        picks: bool,
    ) -> None:
        self.rows, self._width, self._device = rows, width, device if picks else Device("cpu")
        self.graph: Graph | None = None
        self.has_run = False
        tables = list(map(table_name, range(pools)))
        inputs: dict[str, tuple[type, tuple[int, ...]]] = {
            "input_ids": (np.int64, (1, tokens)),
            "position_ids": (np.int64, (1, tokens)),
            "lengths": (np.int64, (rows,)),
            OFFSETS: (np.int32, (rows + 1,)),
            LAST_TOKENS: (np.int32, (rows,)),
            **dict.fromkeys(tables, (np.int32, (rows, width))),
        }
        outputs: dict[str, tuple[type, tuple[int, ...]]] = {}
        if picks:
            inputs |= {DRAWS: (np.float64, (rows, 4)), CONTROLS: (np.float64, (rows, 6))}
            outputs[NEXT_TOKEN] = np.int64, (rows,)
            outputs[LOGPROBS] = np.float32, (rows, 1 + MOST_LOGPROBS, 2)

        self._inputs, self._places, size = list(inputs), {}, 0
        for name, (dtype, shape) in (inputs | outputs).items():
            self._places[name] = size
            size += round_up(math.prod(shape) * np.dtype(dtype).itemsize, _ALIGNMENT)
        self.host = memory.shared_block(size)
        self.uploaded = memory.block(self._places[NEXT_TOKEN]) if picks else self.host
        self._bytes = self.host.bytes()
        self.arrays: dict[str, npt.NDArray[Any]] = {
            name: np.ndarray(shape, dtype, self._bytes, self._places[name])
            for name, (dtype, shape) in (inputs | outputs).items()
        }
        # Writing one element takes a fifth of the time through these.
        filled = "input_ids", "position_ids", "lengths", OFFSETS, LAST_TOKENS
        self._views = [self.arrays[name].reshape(-1).data for name in filled]
        self._tables = [self.arrays[name].reshape(-1).data for name in tables]

    @property
    def upload(self) -> Copy:
        return self.uploaded.address, self.host.address, self.uploaded.size

    def bind(self, binding: ort.IOBinding) -> None:
        for name, array in self.arrays.items():
            is_input = name in self._inputs
            bind = binding.bind_input if is_input else binding.bind_output
            address = self.uploaded.address + self._places[name] if is_input else array.ctypes.data
            bind(
                name, self._device.kind, self._device.index, array.dtype.type, array.shape, address
            )

    def fill(self, step: Step) -> None:
        """Rows past the step's are empty, and tokens past its last belong to no row."""
        ids, positions, lengths, offsets, last_tokens = self._views
        end = 0
        for row, (request, count) in enumerate(step):
            first = request.computed
            position = first + request.shift
            if count == 1:
                ids[end], positions[end] = request.tokens[first], position
            else:
                self.arrays["input_ids"][0, end : end + count] = request.tokens[
                    first : first + count
                ]
                self.arrays["position_ids"][0, end : end + count] = np.arange(count) + position
            end += count
            lengths[row], offsets[row + 1], last_tokens[row] = first, end, end - 1
            start = row * self._width
            for table, pages in zip(self._tables, request.pages, strict=True):
                table[start : start + len(pages)] = pages
        if len(step) < self.rows:
            self.arrays["lengths"][len(step) :] = 0
            self.arrays[OFFSETS][len(step) + 1 :] = end

    def pass_tokens_to(self, twin: "Frame") -> None:
        """From now on the GPU writes its picks where `twin` has its ids. A row has one token."""
        self.arrays[NEXT_TOKEN], self._twins_block = twin.arrays["input_ids"][0], twin.host

    def follow(self, running: "Frame", step: Step, page_size: int) -> bool:
        """Becomes the step of the tokens that its twin is picking, if the tables have room."""
        after_ids = slice(self._places["position_ids"], self.uploaded.size)
        self._bytes[after_ids] = running._bytes[after_ids]
        self.arrays["position_ids"][0, : len(step)] += 1
        self.arrays["lengths"][: len(step)] += 1
        for row, (request, _) in enumerate(step):
            entry, slot = divmod(request.computed, page_size)
            if slot == 0:
                if entry == self._width:
                    return False
                for table, pages in zip(self._tables, request.pages, strict=True):
                    table[row * self._width + entry] = pages[entry]
        return True
