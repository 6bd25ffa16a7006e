"""Device memory that batches use one after another."""

import math
from typing import Any

import numpy as np
import numpy.typing as npt
import onnxruntime as ort

from onnx_ops.runtime import cuda_driver
from onnx_ops.runtime.devices import Device
from onnx_ops.runtime.memory import round_up

_ALIGNMENT = 256


class Workspace:
    """Gives batches of one shape the same addresses, so that they can replay one CUDA graph.

    ONNX Runtime frees no graph before its session, so capturing one for each request would leak.
    """

    def __init__(self, device: Device) -> None:
        self.graph_ids: dict[tuple[int, int], int] = {}  # by batch size and capacity
        self._device = device
        self._buffers: dict[tuple[str, tuple[int, ...]], ort.OrtValue] = {}
        self._caches: ort.OrtValue | None = None

    def allocate(self, shape: tuple[int, ...], dtype: npt.DTypeLike) -> ort.OrtValue:
        """ONNX Runtime owns it, since a binding would not keep a NumPy array alive."""
        return ort.OrtValue.ortvalue_from_shape_and_type(
            list(shape), np.dtype(dtype).type, self._device.kind, self._device.index
        )

    def write(self, value: ort.OrtValue, array: npt.NDArray[Any]) -> None:
        self._select()
        value.update_inplace(array)

    def read(self, value: ort.OrtValue) -> npt.NDArray[Any]:
        self._select()
        return value.numpy()

    def buffer(self, name: str, shape: tuple[int, ...], dtype: npt.DTypeLike) -> ort.OrtValue:
        if (name, shape) not in self._buffers:
            self._buffers[name, shape] = self.allocate(shape, dtype)
        return self._buffers[name, shape]

    def caches(self, count: int, size: int) -> list[int]:
        """The addresses of `count` caches of `size` bytes. Growing outdates the graphs."""
        pitch = round_up(size, _ALIGNMENT)
        if self._caches is None or math.prod(self._caches.shape()) < count * pitch:
            self._caches = None  # free the old memory first
            self.graph_ids.clear()
            # Stale slots never reach a result, but denormals in them slow the CPU's standard graph.
            self._caches = (
                ort.OrtValue.ortvalue_from_numpy(np.zeros((count, pitch), np.uint8))
                if self._device.kind == "cpu"
                else self.allocate((count, pitch), np.uint8)
            )
        return [self._caches.data_ptr() + i * pitch for i in range(count)]

    def _select(self) -> None:
        if self._device.kind == "cuda":
            cuda_driver.select(self._device.index)
