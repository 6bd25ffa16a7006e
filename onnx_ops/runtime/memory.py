"""Blocks of memory to bind to a session, the same way on the CPU and on a GPU."""

import contextlib
import ctypes
import mmap
import os
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt

from onnx_ops.runtime import cuda_driver
from onnx_ops.runtime.devices import Device

_CONTAINER_LIMITS = [
    Path("/sys/fs/cgroup", n) for n in ("memory.max", "memory/memory.limit_in_bytes")
]


def round_up(count: int, multiple: int) -> int:
    return (count + multiple - 1) // multiple * multiple


class Block:
    def __init__(self, owner: object, address: int, size: int) -> None:
        self._owner, self.address, self.size = owner, address, size

    def bytes(self) -> npt.NDArray[np.uint8]:
        """Of a block that the host can reach. The block must outlive them."""
        return np.ctypeslib.as_array((ctypes.c_uint8 * self.size).from_address(self.address))


class Memory:
    """The host's. Its blocks start as zeros, and take up no memory until they are written."""

    def spare_bytes(self) -> int:
        """How much a cache may take, and still leave room for everything else."""
        most = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        for limit in _CONTAINER_LIMITS:
            with contextlib.suppress(OSError, ValueError):  # it is missing, or says "max"
                most = min(most, int(limit.read_text()))
        return most // 2

    def block(self, size: int) -> Block:
        try:
            array = np.frombuffer(mmap.mmap(-1, size, mmap.MAP_PRIVATE), np.uint8)
        except OSError:
            raise MemoryError(f"cannot allocate {size} bytes") from None
        return Block(array, array.ctypes.data, size)

    def shared_block(self, size: int) -> Block:
        """One that both the host and the device can reach, filled with zeros."""
        return self.block(size)

    def copy(self, target: int, source: int, size: int) -> None:
        ctypes.memmove(target, source, size)

    def read(self, address: int, count: int, dtype: npt.DTypeLike) -> npt.NDArray[Any]:
        array = np.empty(count, dtype)
        self.copy(array.ctypes.data, address, array.nbytes)
        return array


class CudaMemory(Memory):
    """Copies take their turn on `stream`, and are waited for."""

    def __init__(self, device: Device) -> None:
        self.stream = cuda_driver.Stream(device.index)

    def spare_bytes(self) -> int:
        return cuda_driver.free_bytes(self.stream.index) * 4 // 5

    def block(self, size: int) -> Block:
        allocation = cuda_driver.Allocation(self.stream.index, size)
        return Block(allocation, allocation.address, size)

    def shared_block(self, size: int) -> Block:
        allocation = cuda_driver.Allocation(self.stream.index, size, pinned=True)
        ctypes.memset(allocation.address, 0, size)
        return Block(allocation, allocation.address, size)

    def copy(self, target: int, source: int, size: int) -> None:
        cuda_driver.select(self.stream.index)
        self.stream.copy(target, source, size)
        self.stream.wait()
