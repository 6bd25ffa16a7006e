"""Runs a step in ONNX Runtime: owns the pages' memory, and on CUDA the graphs."""

import functools
import math
from collections.abc import Callable

import numpy as np
import onnx_ir as ir
import onnxruntime as ort

from onnx_ops.artifact.manifest import Manifest
from onnx_ops.generation.engine import Picks
from onnx_ops.generation.frame import Frame
from onnx_ops.generation.picker import Picker
from onnx_ops.generation.sampling import Logits
from onnx_ops.generation.scheduler import Step
from onnx_ops.passes.decode_step import COUNTS, NEXT_TOKEN
from onnx_ops.passes.paging import Windows
from onnx_ops.runtime import cuda_driver
from onnx_ops.runtime.cuda_graph import capture
from onnx_ops.runtime.devices import Device
from onnx_ops.runtime.memory import Block, CudaMemory, Memory, round_up

_MOST_REPLAYED = 2048  # in a longer step the GPU is slower than the launches


def padded(tokens: int) -> int:
    """The tokens of the CUDA graph that runs these: 18 graphs serve every step of up to 1024."""
    power = _power_of_two(tokens)
    return power if tokens <= 32 else round_up(tokens, min(power // 4, 128))


def _power_of_two(count: int) -> int:
    return 1 << (count - 1).bit_length()


class PagedRunner:
    def __init__(
        self,
        session: ort.InferenceSession,
        manifest: Manifest,
        device: Device,
        memory: Memory,
        windows: Windows,
        page_size: int,
        *,
        cuda_graph: bool,
    ) -> None:
        self.survives_fork = device.kind == "cpu"
        self._session, self._device, self._memory = session, device, memory
        self._cuda_graph, self._pools = cuda_graph, len(windows)
        self._sizes: dict[str, int] = {}  # each cache's pages; a failed resize leaves spare ones
        self._picks = any(output.name == NEXT_TOKEN for output in session.get_outputs())
        # A step that picks runs on our stream. Its graph is waited for when its results are needed.
        self._stream = memory.stream if self._picks and isinstance(memory, CudaMemory) else None
        self._vocabulary, self._page_size = manifest.vocab_size, page_size
        pasts = [x for x in session.get_inputs() if x.name.startswith("past.")]
        self._types = {x.name: ir.DataType[x.type[len("tensor(") : -1].upper()] for x in pasts}
        self._pages = {x.name: [x.shape[1], page_size, x.shape[3]] for x in pasts}
        self.page_bytes = {
            name: math.prod(page) * self._types[name].bitwidth // 8
            for name, page in self._pages.items()
        }
        self._binding = session.io_binding()

        self._caches: dict[str, Block] = {}
        # By tokens and rows. A step that can be repeated has two frames, which take turns.
        self._frames: dict[tuple[int, int], list[Frame]] = {}
        self._bound: Frame | None = None
        self._are_caches_bound = False
        self._rows = self._width = self._most_tokens = 0  # the most so far, rounded up
        self._picker: Picker | None = None

    def resizer(self, names: list[str]) -> Callable[[int], None]:
        """For the pool that these caches belong to."""
        return functools.partial(self._resize, names)

    @property
    def repeater(self) -> "PagedRunner | None":
        return self if self._cuda_graph else None

    def start(self, step: Step) -> None:
        if self._device.kind == "cuda":
            cuda_driver.select(self._device.index)
        self._turns, self._is_repeated = self._frames_for(step), False
        frame = self._turns[0]
        frame.fill(step)
        if self._picker:
            self._picker.ask(frame, step)
        if frame.graph:
            frame.graph.launch()
            return
        replays = self._cuda_graph and frame.arrays["input_ids"].size <= _MOST_REPLAYED
        if replays and self._stream and frame.has_run:  # so the libraries are set up
            for each in reversed(self._turns):
                self._bind(each)
                each.graph = capture(self._stream, self._session, self._binding, each.upload)
        self._run(frame)

    def repeat(self, step: Step) -> bool:
        running, twin, picker = self._turns[0], self._turns[-1], self._picker
        if twin is running or not (running.graph and twin.graph and picker):
            return False
        if picker.needs_the_host or not twin.follow(running, step, self._page_size):
            return False
        picker.ask_again(twin, step)
        cuda_driver.select(self._device.index)
        twin.graph.launch()
        self._is_repeated = True
        return True

    def finish(self) -> Picks:
        frame = self._turns[0]
        if frame.graph:
            cuda_driver.select(self._device.index)
            frame.graph.wait()
        if self._is_repeated:
            self._turns, self._is_repeated = self._turns[::-1], False
        return self._picker.picks(frame) if self._picker else ([-1] * frame.rows, {})

    def logits(self, row: int) -> Logits:
        size = self._vocabulary
        return self._memory.read(self._logits.address + 4 * row * size, size, np.float32)

    def forget(self) -> None:
        if self._stream:
            self._stream.wait()
        # So that the next step makes its buffers again
        self._rows, self._most_tokens, self._bound = 0, 0, None

    def _resize(self, names: list[str], pages: int) -> None:
        """One cache at a time, so that it takes little more than the new size."""
        self._frames.clear()
        self._are_caches_bound = False
        with cuda_driver.TURN:
            for name in names:
                # One is spare: on an H100, steps that prefetch an allocation's last page are slow.
                old, size = self._caches.get(name), (pages + 1) * self.page_bytes[name]
                if old is None or old.size < size:
                    new = self._memory.block(size)
                    if old is not None:
                        self._memory.copy(new.address, old.address, old.size)
                    self._caches[name] = new
        self._sizes |= dict.fromkeys(names, pages)

    def _frames_for(self, step: Step) -> list[Frame]:
        tokens = longest = 0
        for request, count in step:
            tokens += count
            longest = max(longest, request.computed + count)
        rows = len(step)
        if rows > self._rows or longest > self._width * self._page_size:
            self._make_room(rows, longest)
        if self._cuda_graph:
            tokens = padded(tokens)
            rows = min(tokens, self._rows)
        if (frames := self._frames.get((tokens, rows))) is None:
            # A larger run may move a buffer that ONNX Runtime keeps, from under the older graphs.
            if not self._cuda_graph or tokens > self._most_tokens:
                self._frames.clear()
            self._most_tokens = max(self._most_tokens, tokens)
            sizes = tokens, rows, self._width, self._pools
            frames = [Frame(self._memory, self._device, *sizes, picks=self._picks)]
            if self._cuda_graph and tokens == rows:
                frames.append(Frame(self._memory, self._device, *sizes, picks=True))
                frames[0].pass_tokens_to(frames[1])
                frames[1].pass_tokens_to(frames[0])
            self._frames[tokens, rows] = frames
        return frames

    def _make_room(self, rows: int, longest: int) -> None:
        self._frames.clear()
        self._width = max(self._width, _power_of_two(max(longest, 2048)) // self._page_size)
        if rows > self._rows:
            rows = _power_of_two(rows)
            with cuda_driver.TURN:
                self._logits = self._memory.block(4 * rows * self._vocabulary)
                if self._picks:
                    self._picker = Picker(self._memory, rows, self._vocabulary)
            self._rows = rows

    def _bind(self, frame: Frame) -> None:
        binding, place = self._binding, (self._device.kind, self._device.index)
        frame.bind(binding)
        shape = [frame.rows, self._vocabulary]
        binding.bind_output("logits", *place, np.float32, shape, self._logits.address)
        if self._picker:
            shape = [self._rows, self._vocabulary]
            binding.bind_input(COUNTS, *place, np.int32, shape, self._picker.counts.address)
        if not self._are_caches_bound:
            for name, block in self._caches.items():
                shape = [self._sizes[name], *self._pages[name]]
                cache = *place, int(self._types[name]), shape, block.address
                binding.bind_input(name, *cache)
                binding.bind_output(name.replace("past", "present"), *cache)
        self._bound, self._are_caches_bound = frame, True

    def _run(self, frame: Frame) -> None:
        if self._device.kind == "cuda" and not self._picks:
            # Some standard operators run on the CPU, and binding is what copies an input to them.
            self._bound, self._are_caches_bound = None, False
        if self._bound is not frame:
            self._bind(frame)
        if self._stream:
            self._stream.copy(*frame.upload)
        self._session.run_with_iobinding(self._binding)
        frame.has_run = True
