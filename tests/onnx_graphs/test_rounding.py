"""Rounding a matrix to 8 or 4 bits, read back by ONNX's reference DequantizeLinear."""

import numpy as np
import onnx_ir as ir
import pytest
from onnx.reference import ReferenceEvaluator

from onnx_ops.graph import rounding


def restored(matrix, bits, importance=None):
    arrays = [a for a in rounding.rounded(matrix, bits, importance) if a is not None]
    parts = [ir.val(f"x{n}", const_value=rounding.tensor_of(a)) for n, a in enumerate(arrays)]
    node = ir.node("DequantizeLinear", parts, {"axis": 0, "block_size": 32})
    graph = ir.Graph([], node.outputs, nodes=[node], initializers=parts, opset_imports={"": 21})
    (result,) = ReferenceEvaluator(ir.to_proto(ir.Model(graph, ir_version=10))).run(None, {})
    assert result.dtype == matrix.dtype
    return result.astype(np.float64)


def test_random_matrices(seed, monkeypatch):
    monkeypatch.setattr(rounding, "_AT_A_TIME", 500)
    random = np.random.default_rng(seed)
    dtype, exponents = [(np.float32, (-30, 30)), (np.float16, (-2, 3.5))][seed % 2]
    rows, columns = random.integers(1, 100, 2)
    sizes = 10 ** random.uniform(*exponents, columns)
    matrix = (random.normal(random.choice([0, 3]), 1, (rows, columns)) * sizes).astype(dtype)
    matrix[:, random.integers(columns)] = 0
    for bits, share in ((8, 0.6 / 127), (4, 0.25)):
        errors = np.abs(restored(matrix, bits) - matrix)
        for start in range(0, rows, 32):
            block = slice(start, start + 32)
            assert (errors[block] <= share * np.abs(matrix[block].astype(float)).max(0)).all()


@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_the_ends_of_the_type_stay_finite(dtype, bits):
    limits = np.finfo(dtype)
    most = limits.max / 2
    columns = [(most, -most), (most, 1), (limits.smallest_subnormal, 0)]
    matrix = np.tile(np.array(columns, dtype).T, (16, 1))
    result = restored(matrix, bits)
    assert np.isfinite(result).all()
    np.testing.assert_allclose(result[0], matrix[0], rtol=0.15)
    for bad in (limits.max, np.nan):
        with pytest.raises(OverflowError, match="would not round to a finite"):
            rounding.rounded(np.full((3, 2), bad, dtype), bits)


def test_four_bits_beat_plain_rounding_and_favour_important_rows():
    random = np.random.default_rng(0)
    matrix = random.normal(size=(32, 2000)).astype(np.float32)
    step = np.ptp(matrix, axis=0) / 15
    plain = np.square(np.rint(matrix / step) * step - matrix)
    even = np.square(restored(matrix, 4) - matrix)
    weighted = np.square(restored(matrix, 4, np.where(np.arange(32) == 5, 1e3, 1)) - matrix)
    assert even.mean() < 0.92 * plain.mean()
    assert weighted[5].mean() < 0.2 * even[5].mean()
