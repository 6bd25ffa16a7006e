"""Rounds a matrix to 8 or 4 bits, in blocks that share a scale, as DequantizeLinear reads them."""

from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
import onnx_ir as ir

Array = npt.NDArray[Any]
BLOCK_SIZE = 32  # ONNX Runtime's CPU kernels round their input in the same blocks
_AT_A_TIME = 2**17  # elements, which stay in the cache while the steps are tried
# Shares of the step that spans a block. A smaller one clips a weight, and rounds the rest better.
_STEPS = (1.0, 1.04, 0.97, 0.94, 0.91, 0.88)


class Rounded(NamedTuple):
    """The weights are `(values - zeros) * scales`. In 8 bits there are no `zeros`."""

    values: Array
    scales: Array
    zeros: Array | None


def _stored(scales: Array, dtype: np.dtype[Any]) -> Array:
    """As the file will hold them, and never 0."""
    return np.maximum(scales.astype(dtype), np.finfo(dtype).smallest_subnormal).astype(np.float32)


def _to_8_bits(blocks: Array, dtype: np.dtype[Any]) -> Rounded:
    scales = _stored(np.abs(blocks).max(1, keepdims=True) / 127, dtype)
    return Rounded(np.rint(blocks / scales).clip(-127, 127), scales, None)


def _to_4_bits(blocks: Array, dtype: np.dtype[Any], importance: Array) -> Rounded:
    """Tries several steps, fits a scale to each by least squares, and keeps each block's best."""
    low, high = blocks.min(1, keepdims=True, initial=0), blocks.max(1, keepdims=True, initial=0)
    step = _stored(high / 15 - low / 15, dtype)
    zeros, in_steps = np.rint(-low / step).clip(0, 15), blocks / step

    def levels(share: Array | float) -> Array:
        return np.rint(in_steps / share).clip(-zeros, 15 - zeros)

    def dot(one: Array, other: Array) -> Array:
        return importance[:, None] @ (one * other)

    fits, gains = [], []
    for tried in map(levels, _STEPS):
        overlap = dot(tried, in_steps)
        fits.append(overlap / np.maximum(dot(tried, tried), 1e-30))
        gains.append(fits[-1] * overlap)  # by how much the squared error falls
    fit = np.take_along_axis(np.stack(fits), np.argmax(gains, 0)[None], 0)[0]
    scales = _stored(step * fit, dtype)
    return Rounded(levels(scales / step) + zeros, scales, zeros)


def rounded(matrix: Array, bits: int, importance: Array | None = None) -> Rounded:
    """The blocks run down the columns, and the last of each may be short.

    Args:
        importance: how much an error in each row counts, in 4 bits.
    """
    (rows, columns), dtype = matrix.shape, matrix.dtype
    count, spare = -(-rows // BLOCK_SIZE), (0, -rows % BLOCK_SIZE)
    shares = np.ones(rows) if importance is None else importance / (importance.max() or 1) + 1e-8
    shares = np.pad(shares, spare).astype(np.float32).reshape(count, BLOCK_SIZE)

    values = np.empty((rows, columns), np.int8 if bits == 8 else np.uint8)
    scales, zeros = np.empty((count, columns), dtype), np.empty((count, columns), np.uint8)
    width = max(_AT_A_TIME // rows, 1)
    for start in range(0, columns, width):
        part = np.s_[:, start : start + width]
        wide = np.pad(matrix[part].astype(np.float32, order="C"), (spare, (0, 0)))
        if not (largest := np.abs(wide).max()) <= np.finfo(dtype).max / 2:
            raise OverflowError(f"it holds {largest:g}, which would not round to a finite {dtype}")
        blocks = wide.reshape(count, BLOCK_SIZE, -1)
        found = _to_8_bits(blocks, dtype) if bits == 8 else _to_4_bits(blocks, dtype, shares)
        values[part], scales[part] = found.values.reshape(wide.shape)[:rows], found.scales[:, 0]
        if found.zeros is not None:
            zeros[part] = found.zeros[:, 0]
    return Rounded(values, scales, None if bits == 8 else zeros)


def tensor_of(array: Array) -> ir.TensorProtocol:
    """Unsigned values have 4 bits. Two share a byte, and the first has its low half."""
    if array.dtype != np.uint8:
        return ir.Tensor(np.ascontiguousarray(array))
    flat = np.pad(array.reshape(-1), (0, array.size % 2))
    return ir.PackedTensor(flat[::2] | flat[1::2] << 4, ir.DataType.UINT4, shape=array.shape)
