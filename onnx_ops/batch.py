"""The device buffers of one batch of sequences, and the runs of the model over them."""

from collections.abc import Sequence

import numpy as np
import numpy.typing as npt
import onnx
import onnxruntime as ort

from onnx_ops.folder import Manifest
from onnx_ops.runtime import Device

NO_GRAPH = -1
_TYPES = {
    "float32": onnx.TensorProto.FLOAT,
    "float16": onnx.TensorProto.FLOAT16,
    "bfloat16": onnx.TensorProto.BFLOAT16,
}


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
    ) -> None:
        self.size, self.capacity = size, capacity
        self._session, self._device = session, device
        self._mask = self._upload(np.ones((size, capacity), np.bool_))
        self._lengths = self._upload(np.zeros(size, np.int64))
        self._tokens = self._upload(np.zeros((size, 1), np.int64))
        self._positions = self._upload(np.zeros((size, 1), np.int64))
        self._logits = self._upload(np.zeros((size, manifest.vocab_size), np.float32))
        self._padding = np.zeros((size, 1), np.int64)
        self.filled = 0

        shape = (size, manifest.kv_heads, capacity, manifest.head_size)
        self._caches = [
            (past, present, self._cache(shape, manifest.dtype))
            for past, present in zip(
                manifest.cache_names("past"), manifest.cache_names("present"), strict=True
            )
        ]
        self._step_binding = self._bind(self._tokens, self._positions)
        self._step_options, self._prompt_options = _run_options(graph_id), _run_options(NO_GRAPH)

    def start(self, prompts: Sequence[Sequence[int]]) -> npt.NDArray[np.float32]:
        """Runs the prompts, padded on the left, and returns the logits that follow each."""
        width = max(map(len, prompts))
        tokens = np.zeros((self.size, width), np.int64)
        for row, prompt in zip(tokens, prompts, strict=True):
            row[width - len(prompt) :] = prompt
        self._padding = np.array([[width - len(prompt)] for prompt in prompts], np.int64)
        self._mask.update_inplace(np.arange(self.capacity) >= self._padding)
        positions = np.maximum(np.arange(width) - self._padding, 0)
        self.filled = 0
        binding = self._bind(self._upload(tokens), self._upload(positions))
        return self._run(binding, self._prompt_options, width)

    def step(self, tokens: Sequence[int]) -> npt.NDArray[np.float32]:
        """Appends one token to each sequence. The logits are valid until the next run."""
        self._tokens.update_inplace(np.array(tokens, np.int64).reshape(self.size, 1))
        self._positions.update_inplace(self.filled - self._padding)
        return self._run(self._step_binding, self._step_options, 1)

    def _run(
        self, binding: ort.IOBinding, options: ort.RunOptions, tokens: int
    ) -> npt.NDArray[np.float32]:
        self._lengths.update_inplace(np.full(self.size, self.filled, np.int64))
        self._session.run_with_iobinding(binding, options)
        self.filled += tokens
        logits: npt.NDArray[np.float32] = self._logits.numpy()
        return logits

    def _bind(self, tokens: ort.OrtValue, positions: ort.OrtValue) -> ort.IOBinding:
        binding = self._session.io_binding()
        binding.bind_ortvalue_input("input_ids", tokens)
        binding.bind_ortvalue_input("position_ids", positions)
        binding.bind_ortvalue_input("attention_mask", self._mask)
        binding.bind_ortvalue_input("lengths", self._lengths)
        binding.bind_ortvalue_output("logits", self._logits)
        for past, present, cache in self._caches:
            binding.bind_ortvalue_input(past, cache)
            binding.bind_ortvalue_output(present, cache)
        return binding

    def _upload(self, array: npt.NDArray[np.generic]) -> ort.OrtValue:
        """Copies on the CPU too, so that the value does not depend on the array's lifetime."""
        device = self._device
        value = ort.OrtValue.ortvalue_from_shape_and_type(
            list(array.shape), array.dtype.type, device.kind, device.index
        )
        value.update_inplace(array)
        return value

    def _cache(self, shape: tuple[int, ...], dtype: str) -> ort.OrtValue:
        if self._device.kind == "cpu":
            # Stale slots never reach a result, but denormals in them slow the standard graph.
            return ort.OrtValue.ortvalue_from_numpy(np.zeros(shape, dtype))
        return ort.OrtValue.ortvalue_from_shape_and_type(
            list(shape), _TYPES[dtype], "cuda", self._device.index
        )


def _run_options(graph_id: int) -> ort.RunOptions:
    options = ort.RunOptions()
    options.add_run_config_entry("gpu_graph_id", str(graph_id))
    return options
