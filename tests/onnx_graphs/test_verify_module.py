"""`verify` passes a module's faithful export, and fails one that means something else."""

import pytest
import torch

import te_softmax
from support.graphs import failures, setting, tamper
from support.paths import Wrapped, export


def causal(q, k, mask):
    return te_softmax.attention(q, k, k, mask, causal=True)


def example(queries, keys, **where):
    mask = torch.arange(keys, device=where.get("device")) > 0
    return torch.randn(2, 2, queries, 8, **where), torch.randn(2, 2, keys, 8, **where), mask


def test_module(device, dtype, tmp_path):
    path, module = tmp_path / "model.onnx", Wrapped(causal).train()
    dynamic = [{2: "queries"}, {2: "keys"}, {0: "keys"}]
    path.write_bytes(export(causal, example(4, 4, dtype=dtype), fused=True, dynamic=dynamic))
    examples = [example(*sizes, dtype=dtype, device=device) for sizes in ((4, 4), (2, 9))]
    report = te_softmax.verify(module, path, examples)
    assert report and len(report.rows) == 4 and module.training
    assert report.rows[1].error == 0

    tamper(path, setting("top_left", 1))
    assert te_softmax.verify(module, path, examples[0])
    assert failures(te_softmax.verify(module, path, examples)) == {("example 2", "fused")}


def test_frozen_axis_is_a_failure_with_its_cause(tmp_path):
    path = tmp_path / "model.onnx"
    path.write_bytes(export(causal, example(4, 4), fused=False))
    report = te_softmax.verify(Wrapped(causal), path, example(3, 4))
    assert not report and "FAILED" in str(report) and "invalid dimensions" in str(report)
    with pytest.raises(TypeError, match="a tuple of arguments"):
        te_softmax.verify(Wrapped(causal), path, [])


def test_module_that_updates_its_caches(tmp_path):
    def step(q, k_cache, v_cache, lengths):
        return te_softmax.cached_attention(q, q, q, k_cache, v_cache, lengths), k_cache, v_cache

    inputs = (torch.randn(1, 2, 3, 8), *(torch.zeros(1, 2, 9, 8) for _ in "kv"), torch.tensor([2]))
    (tmp_path / "model.onnx").write_bytes(export(step, inputs, fused=True))
    assert te_softmax.verify(Wrapped(step), tmp_path / "model.onnx", inputs)
    assert not inputs[1].any()
