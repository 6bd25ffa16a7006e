"""`verify` passes a faithful export, and fails one that means something else."""

import onnx
import pytest
import torch

import te_softmax
from support.models import tiny, tiny_gpt2
from support.paths import Wrapped, export
from te_softmax.cli import main
from te_softmax.huggingface import attention


def tamper(path, change):
    model = onnx.load(path)
    for node in model.graph.node:
        if node.domain == "te_softmax":
            change(model, node)
    onnx.save(model, path)


def setting(name, value):
    def change(model, node):
        next(attribute for attribute in node.attribute if attribute.name == name).i = value

    return change


def ignoring_the_mask(model, node):
    node.input[-1] = "always"
    if all(weight.name != "always" for weight in model.graph.initializer):
        model.graph.initializer.append(
            onnx.helper.make_tensor("always", onnx.TensorProto.BOOL, [1], [True])
        )


def looking_ahead_in_the_fallback(model, node):
    for inner in model.functions[0].node:
        if inner.op_type == "Greater":
            inner.op_type = "GreaterOrEqual"


def failures(report):
    return {(row.case, row.path) for row in report.rows if not row.ok}


@pytest.fixture
def exported(tmp_path):
    def make(model, *options):
        model.save_pretrained(tmp_path / "checkpoint")
        assert main(["export", str(tmp_path / "checkpoint"), str(tmp_path / "out"), *options]) == 0
        return tmp_path / "out"

    return make


@pytest.mark.parametrize("dtype_name", ["fp32", "fp16"])
def test_command_catches_a_lost_mask(dtype_name, exported, device, capsys):
    folder = exported(tiny("LlamaForCausalLM", initializer_range=0.02), "--dtype", dtype_name)
    assert main(["verify", str(folder), "--device", device]) == 0
    printed = capsys.readouterr().out
    for case in ("left padding", "right padding", "batch 1", "empty past", "chunked", "70 tokens"):
        assert case in printed
    assert printed.endswith("All 14 match the source model.\n")

    tamper(folder / "model.onnx", ignoring_the_mask)
    assert main(["verify", str(folder), "--device", device]) == 1
    wrong = [line for line in capsys.readouterr().out.splitlines() if "MISMATCH" in line]
    assert len(wrong) == 8 and not any("batch 1" in line for line in wrong)


@pytest.mark.parametrize(
    ("make", "change", "path"),
    [
        (tiny_gpt2, setting("window_left", 40), "fused"),
        (tiny_gpt2, looking_ahead_in_the_fallback, "standard"),
        (lambda: tiny("BertModel"), setting("window_right", 0), "fused"),
    ],
)
def test_each_path_is_checked(make, change, path, exported):
    folder = exported(make())
    tamper(folder / "model.onnx", change)
    assert {row[1] for row in failures(te_softmax.verify_pretrained(folder, device="cpu"))} == {
        path
    }


def test_export_keeps_the_old_folder_if_its_quick_check_fails(exported, monkeypatch, capsys):
    folder = exported(tiny("MistralForCausalLM", sliding_window=4))
    before, faithful = (
        {path: path.read_bytes() for path in folder.iterdir()},
        attention.attend_cached,
    )
    monkeypatch.setattr(
        attention, "attend_cached", lambda *a, sliding_window, **k: faithful(*a, **k)
    )
    assert main(["export", str(folder.parent / "checkpoint"), str(folder)]) == 1
    assert "MISMATCH" in capsys.readouterr().err
    assert {path: path.read_bytes() for path in folder.iterdir()} == before


def test_folder_needs_its_own_source(tmp_path):
    folder = te_softmax.export_pretrained(tiny_gpt2(), tmp_path)
    with pytest.raises(ValueError, match="does not record its source"):
        te_softmax.verify_pretrained(folder)
    with pytest.raises(ValueError, match="'gpt2' of 2 layers"):
        te_softmax.verify_pretrained(folder, tiny("LlamaForCausalLM"))
    assert not te_softmax.verify_pretrained(folder, tiny_gpt2(initializer_range=0.29), max_length=9)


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
