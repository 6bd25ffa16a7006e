"""Drives `model.onnx` itself, with its padded batch and a whole cache for each sequence."""

import math
from collections.abc import Sequence

import numpy as np
import numpy.typing as npt
import onnx_ir as ir
import onnxruntime as ort

from onnx_ops.artifact.manifest import Manifest
from onnx_ops.generation.sampling import Sampler
from onnx_ops.generation.workspace import Workspace
from onnx_ops.passes.decode_step import DRAWS, NEXT_TOKEN
from onnx_ops.runtime.devices import Device

NO_GRAPH = -1
DEFAULT_CHUNK = 1024
# What changes from step to step is uploaded at once, as rows of one 8-byte word per sequence.
_TOKENS, _POSITIONS, _LENGTHS, _DRAWS, _ROWS = 0, 1, 2, 3, 7


def element_type(manifest: Manifest) -> ir.DataType:
    return ir.DataType[manifest.dtype.removesuffix("32").upper()]  # float32 is FLOAT


class Batch:
    """Each cache is one buffer, bound as both past and present, so it is updated in place.

    The one-token step keeps every address fixed, which lets a CUDA graph replay it.
    """

    def __init__(
        self,
        session: ort.InferenceSession,
        manifest: Manifest,
        device: Device,
        size: int,
        capacity: int,
        graph_id: int,
        chunk: int = DEFAULT_CHUNK,
        workspace: Workspace | None = None,
    ) -> None:
        """`graph_id` is unused so far, or NO_GRAPH. A `workspace` serves one batch at a time."""
        self.size, self._most_slots, self._chunk = size, capacity, chunk
        self._session, self._device, self._context = session, device, manifest.max_positions
        self._manifest, self._vocabulary = manifest, manifest.vocab_size
        self._workspace = memory = workspace or Workspace(device)
        self._words = np.zeros((_ROWS, size), np.int64)
        self._uploaded = memory.buffer("words", self._words.shape, np.int64)
        picks = any(output.name == NEXT_TOKEN for output in session.get_outputs())
        self._picked = memory.buffer("picked", (size,), np.int64) if picks else None
        self._logits = memory.buffer("logits", (size, manifest.vocab_size), np.float32)
        self._graph_id, self._prompt_options = graph_id, _run_options(NO_GRAPH)
        self._allocate(min(capacity, self._context))  # only padding can use more
        self.reset(np.ones((size, 0), np.bool_))

    def _allocate(self, capacity: int) -> None:
        memory, manifest, device, size = self._workspace, self._manifest, self._device, self.size
        self.capacity, graph_id = capacity, self._graph_id
        self._mask = memory.buffer("mask", (size, capacity), np.bool_)
        dtype = element_type(manifest)
        pasts, presents = manifest.cache_shapes("past"), manifest.cache_names("present")
        shapes = [[size, heads, capacity, width] for heads, width in pasts.values()]
        addresses = memory.caches(len(pasts), max(map(math.prod, shapes)) * dtype.bitwidth // 8)
        places = [
            (device.kind, device.index, int(dtype), shape, at)
            for shape, at in zip(shapes, addresses, strict=True)
        ]
        self._caches = list(zip(pasts, presents, places, strict=True))
        if graph_id != NO_GRAPH:
            graph_id = memory.graph_ids.setdefault((size, capacity), graph_id)
        self._step_binding = self._bind()
        self._bind_row(self._step_binding, "input_ids", _TOKENS, np.int64, 1)
        self._bind_row(self._step_binding, "position_ids", _POSITIONS, np.int64, 1)
        self._step_options = _run_options(graph_id)

    def start(self, prompts: Sequence[Sequence[int]]) -> npt.NDArray[np.float32]:
        """Runs the prompts, padded on the left, and returns the logits that follow each."""
        self.feed_prompts(prompts)
        return self.logits()

    def step(self, tokens: Sequence[int]) -> npt.NDArray[np.float32]:
        """Appends one token to each sequence. The logits are valid until the next run."""
        self.feed(tokens)
        return self.logits()

    def feed_prompts(self, prompts: Sequence[Sequence[int]], sample: Sampler | None = None) -> None:
        """As `start`, but leaves the logits on the device, for `pick` with the same sampler."""
        self._require_rows(len(prompts))
        self._require_rows(sum(len(prompt) > 0 for prompt in prompts))
        self._check(np.concatenate(prompts))
        width = max(map(len, prompts))
        tokens = np.zeros((self.size, width), np.int64)
        for row, prompt in zip(tokens, prompts, strict=True):
            row[width - len(prompt) :] = prompt
        self.reset(np.arange(width) >= np.array([[width - len(prompt)] for prompt in prompts]))
        for begin in range(0, width, self._chunk):
            end = begin + self._chunk
            self.extend(tokens[:, begin:end], sample if end >= width else None)

    def feed(self, tokens: npt.ArrayLike, sample: Sampler | None = None) -> None:
        """As `step`, likewise."""
        tokens = np.asarray(tokens).ravel()
        self._require_rows(len(tokens))
        self._check(tokens)
        self._words[_TOKENS] = tokens
        self._words[_POSITIONS] = self._next_positions(1)[:, 0]
        self._graph_id = NO_GRAPH  # it now stands for these buffers, and for no larger ones
        self._run(self._step_binding, self._step_options, 1, sample)

    def reset(self, is_real: npt.NDArray[np.bool_]) -> None:
        """Empties the caches, and says which of their first slots will not be padding."""
        self.filled = 0
        self._require_room(is_real.shape[1])
        if self._manifest.padding == "left" and (is_real[:, :-1] > is_real[:, 1:]).any():
            raise ValueError("this model has ALiBi, so its padding must be on the left")
        # The sequence with the least padding is the first to reach the end of the context.
        usable = min(self._most_slots, self._context + int((~is_real).sum(1).min()))
        if is_real.shape[1] > usable:
            raise ValueError(
                f"{is_real.shape[1]} more tokens exceed the model's context of {self._context}"
            )
        if usable > self.capacity:
            self._allocate(usable)
        self._usable = usable
        mask = np.ones((self.size, self.capacity), np.bool_)
        mask[:, : is_real.shape[1]] = is_real
        self._workspace.write(self._mask, mask)
        self._positions = np.maximum(mask.cumsum(1) - 1, 0)
        self._shifts = self._manifest.position_shift(is_real.sum(1, keepdims=True))

    def extend(self, tokens: npt.NDArray[np.int64], sample: Sampler | None = None) -> None:
        """Appends `[sequences, count]` tokens."""
        if tokens.shape[1] == 1:
            return self.feed(tokens, sample)
        self._require_rows(len(tokens))
        self._check(tokens.ravel())
        binding = self._bind()
        binding.bind_ortvalue_input("input_ids", self._upload(tokens))
        positions = self._next_positions(tokens.shape[1])
        binding.bind_ortvalue_input("position_ids", self._upload(positions))
        self._run(binding, self._prompt_options, tokens.shape[1], sample)

    def logits(self) -> npt.NDArray[np.float32]:
        return self._workspace.read(self._logits)

    def pick(self, sample: Sampler, sequences: Sequence[int]) -> dict[int, int]:
        """The next token of each of these sequences."""
        if self._picked is not None:
            picked = self._workspace.read(self._picked).tolist()
            # Where a logit is not finite the GPU picks -1, and the sampler says what is wrong.
            if all(picked[index] >= 0 for index in sequences):
                return {index: picked[index] for index in sequences}
        logits = self.logits()
        return {index: sample(index, logits[index]) for index in sequences}

    def _require_rows(self, count: int) -> None:
        if count != self.size:
            raise ValueError(
                f"expected tokens for each of the batch's {self.size} sequences, not for {count}"
            )

    def _check(self, tokens: npt.NDArray[np.int64]) -> None:
        """On CUDA the graph cannot refuse a token."""
        if bad := [token for token in tokens.tolist() if not 0 <= token < self._vocabulary]:
            raise ValueError(f"a token is {bad[0]}; expected ids from 0 to {self._vocabulary - 1}")

    def _require_room(self, count: int) -> None:
        if self.filled + count > self._most_slots:
            raise ValueError(
                f"{count} more tokens do not fit a cache with {self.filled} of its "
                f"{self._most_slots} slots filled"
            )

    def _next_positions(self, count: int) -> npt.NDArray[np.int64]:
        self._require_room(count)
        positions = self._positions[:, self.filled : self.filled + count]
        end = self.filled + count
        if end > self._usable or (end > self._context and positions.max() >= self._context):
            raise ValueError(f"{count} more tokens exceed the model's context of {self._context}")
        if self._manifest.short_context is None:
            return positions
        if (self._manifest.position_shift(positions + 1) > self._shifts).any():
            raise ValueError(
                f"past {self._manifest.short_context} tokens this model computes all its keys "
                "otherwise; start the batch again with all the tokens so far"
            )
        return positions + self._shifts

    def _run(
        self, binding: ort.IOBinding, options: ort.RunOptions, tokens: int, sample: Sampler | None
    ) -> None:
        self._words[_LENGTHS] = self.filled
        if self._picked is not None:
            draws = self._words[_DRAWS:].view(np.float64).reshape(self.size, -1)
            draws[:] = sample.draws() if sample else 0
        self._workspace.write(self._uploaded, self._words)
        self._session.run_with_iobinding(binding, options)
        self.filled += tokens

    def _bind_row(
        self, binding: ort.IOBinding, name: str, row: int, dtype: type, *shape: int
    ) -> None:
        address = self._uploaded.data_ptr() + row * self._words.strides[0]
        device = self._device
        binding.bind_input(name, device.kind, device.index, dtype, [self.size, *shape], address)

    def _bind(self) -> ort.IOBinding:
        """Binds all but the tokens and their positions."""
        binding = self._session.io_binding()
        binding.bind_ortvalue_input("attention_mask", self._mask)
        self._bind_row(binding, "lengths", _LENGTHS, np.int64)
        binding.bind_ortvalue_output("logits", self._logits)
        if self._picked is not None:
            self._bind_row(binding, DRAWS, _DRAWS, np.float64, _ROWS - _DRAWS)
            binding.bind_ortvalue_output(NEXT_TOKEN, self._picked)
        for past, present, place in self._caches:
            binding.bind_input(past, *place)
            binding.bind_output(present, *place)
        return binding

    def _upload(self, array: npt.NDArray[np.int64]) -> ort.OrtValue:
        """Copies on the CPU too, so that the value does not depend on the array's lifetime."""
        value = self._workspace.allocate(array.shape, np.int64)
        self._workspace.write(value, np.ascontiguousarray(array, np.int64))
        return value


def _run_options(graph_id: int) -> ort.RunOptions:
    options = ort.RunOptions()
    options.add_run_config_entry("gpu_graph_id", str(graph_id))
    return options
