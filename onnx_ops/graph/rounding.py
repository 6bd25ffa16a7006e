"""Rounds a matrix to 8 or 4 bits, in blocks that share a scale, as DequantizeLinear reads them."""

import os
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
import onnx_ir as ir

Array = npt.NDArray[Any]
BLOCK_SIZE = 32  # ONNX Runtime's CPU kernels round their input in the same blocks
_AT_A_TIME = 2**17  # elements, which stay in the cache while the steps are tried
_MOST_THREADS = 8  # each holds a few megabytes, and Python's lock between NumPy's calls
# Shares of the step that spans a block. A smaller one clips a weight, and rounds the rest better.
_STEPS = {8: (1.0, 1.01, 1.02, 1.035), 4: (1.0, 1.04, 0.97, 0.94, 0.91, 0.88)}
_FITS = {8: (0.99, 1.5), 4: (0.8, 1.5)}  # bounds what one important weight can do to the others


class Rounded(NamedTuple):
    """The weights are `(values - zeros) * scales`. In 8 bits there are no `zeros`."""

    values: Array
    scales: Array
    zeros: Array | None


def _stored(scales: Array, dtype: np.dtype[Any]) -> Array:
    """As the file will hold them, and never 0."""
    return np.maximum(scales.astype(dtype), np.finfo(dtype).smallest_subnormal).astype(np.float32)


def _round_blocks(blocks: Array, bits: int, dtype: np.dtype[Any], importance: Array) -> Rounded:
    """Tries several steps, fits a scale to each by least squares, and keeps each block's best."""
    low, high = blocks.min(1, keepdims=True, initial=0), blocks.max(1, keepdims=True, initial=0)
    step = _stored(np.maximum(high, -low) / 127 if bits == 8 else high / 15 - low / 15, dtype)
    zeros, in_steps = None if bits == 8 else np.rint(-low / step).clip(0, 15), blocks / step
    ends = (-127, 127) if zeros is None else (-zeros, 15 - zeros)

    def levels(share: Array | float) -> Array:
        return np.rint(in_steps / share).clip(*ends)

    def weighted_sum(terms: Array) -> Array:
        return importance[:, None] @ terms

    fits, errors = [], []
    for tried in map(levels, _STEPS[bits]):
        fits.append(weighted_sum(tried * in_steps) / np.maximum(weighted_sum(tried**2), 1e-30))
        errors.append(weighted_sum((tried * fits[-1] - in_steps) ** 2))
    fit = np.take_along_axis(np.stack(fits), np.argmin(errors, 0)[None], 0)[0]
    scales = _stored(step * fit.clip(*_FITS[bits]), dtype)
    return Rounded(levels(scales / step) + (0 if zeros is None else zeros), scales, zeros)


def rounded(matrix: Array, bits: int, importance: Array | None = None) -> Rounded:
    """The blocks run down the columns, and the last of each may be short.

    Args:
        importance: how much an error in each row counts.
    """
    (rows, columns), dtype = matrix.shape, matrix.dtype
    count, spare = -(-rows // BLOCK_SIZE), (0, -rows % BLOCK_SIZE)
    shares = np.ones(rows) if importance is None else importance / (importance.max() or 1) + 1e-8
    shares = np.pad(shares, spare).astype(np.float32).reshape(count, BLOCK_SIZE)

    values = np.empty((rows, columns), np.int8 if bits == 8 else np.uint8)
    scales, zeros = np.empty((count, columns), dtype), np.empty((count, columns), np.uint8)
    width = max(_AT_A_TIME // rows, 1)

    def round_columns(start: int) -> None:
        part = np.s_[:, start : start + width]
        wide = np.pad(matrix[part].astype(np.float32, order="C"), (spare, (0, 0)))
        if not (largest := np.abs(wide).max()) <= np.finfo(dtype).max / 2:
            raise OverflowError(f"it holds {largest:g}, which would not round to a finite {dtype}")
        blocks = wide.reshape(count, BLOCK_SIZE, -1)
        found = _round_blocks(blocks, bits, dtype, shares)
        values[part], scales[part] = found.values.reshape(wide.shape)[:rows], found.scales[:, 0]
        if found.zeros is not None:
            zeros[part] = found.zeros[:, 0]

    with ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_THREADS)) as threads:
        list(threads.map(round_columns, range(0, columns, width)))
    return Rounded(values, scales, None if bits == 8 else zeros)


def tensor_of(array: Array) -> ir.TensorProtocol:
    """Unsigned values have 4 bits. Two share a byte, and the first has its low half."""
    if array.dtype != np.uint8:
        return ir.Tensor(np.ascontiguousarray(array))
    flat = np.pad(array.reshape(-1), (0, array.size % 2))
    return ir.PackedTensor(flat[::2] | flat[1::2] << 4, ir.DataType.UINT4, shape=array.shape)
