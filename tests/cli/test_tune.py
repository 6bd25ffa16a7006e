"""`te-softmax tune` writes a graph with the same tensors and the same meaning."""

import json

import numpy as np
import onnx
import pytest

import onnx_ops
import te_softmax
from support.families import ENCODERS, family
from support.models import tiny

IDS = np.array([[5, 9, 100, 3], [7, 1, 2, 2]])


def feeds_for(session):
    given = {"input_ids": IDS, "position_ids": np.tile(np.arange(4), (2, 1)), "lengths": [0, 0]}
    given["token_type_ids"] = 0 * IDS
    feeds = {}
    for x in session.get_inputs():
        if x.name.startswith("past."):
            feeds[x.name] = np.zeros((2, x.shape[1], 4, x.shape[3]), np.float32)
        elif x.name == "attention_mask":
            feeds[x.name] = np.ones((2, 4), bool if "bool" in x.type else np.int64)
        else:
            feeds[x.name] = np.array(given[x.name])
    return feeds


@pytest.mark.parametrize("name", ["gpt2", "qwen3", "bloom", "bert", *ENCODERS])
def test_same_tensors_and_results(name, device, run, tmp_path):
    folder, tuned = te_softmax.export_pretrained(family(name), tmp_path / "a"), tmp_path / "t.onnx"
    answer = json.loads(run("tune", folder, tuned, "--json").out)
    assert answer["unfused"] == {}
    onnx.checker.check_model(model := onnx.load(tuned))
    assert {node.domain for node in model.graph.node} == {"", "te_softmax"}
    assert any("Linear" in node.op_type for node in model.graph.node)

    plain = onnx_ops.session(folder / "model.onnx", device="cpu", fused=False)
    session = onnx_ops.session(tuned, device=device, fused=device == "cuda")
    for tensors in ("get_inputs", "get_outputs"):
        assert list(map(str, getattr(session, tensors)())) == list(
            map(str, getattr(plain, tensors)())
        )
    feeds = feeds_for(plain)
    for actual, wanted in zip(session.run(None, feeds), plain.run(None, feeds), strict=True):
        np.testing.assert_allclose(actual, wanted, atol=1e-4)
    if device == "cpu":
        with pytest.raises(Exception, match="input_ids"):
            session.run(None, feeds | {"input_ids": -IDS})


def test_what_stays_unfused_is_said(run, tmp_path):
    folder = te_softmax.export_pretrained(family("granite"), tmp_path)
    assert "nodes: 2 Mul, 2 Add\n" in run("tune", folder / "model.onnx", folder / "tuned.onnx").out


@pytest.mark.gpu
def test_a_generator_says_so_too(exported, tmp_path):
    assert onnx_ops.Generator(exported, device="cuda").unfused == {}
    folder = te_softmax.export_pretrained(family("granite"), tmp_path)
    assert onnx_ops.Generator(folder, device="cuda").unfused == {"Mul": 2, "Add": 2}


def test_refusals(run, tmp_path):
    folder = te_softmax.export_pretrained(tiny("LlamaForCausalLM"), tmp_path / "folder")
    for target in (folder / "model.onnx", tmp_path / "other"):
        assert "name a new file" in run("tune", folder, target, status=1).err
    assert "te_softmax.json" in run("tune", tmp_path, tmp_path / "t.onnx", status=1).err


def test_on_the_cpu_with_the_library(run, tmp_path):
    """A library with no CUDA code does not know the layers' nodes, so their fallbacks run."""
    folder, tuned = (
        te_softmax.export_pretrained(family("qwen3"), tmp_path / "a"),
        tmp_path / "t.onnx",
    )
    run("tune", folder, tuned)
    if onnx_ops.native.cuda_architectures():
        with pytest.raises(ValueError, match=r"tuned for CUDA.*fused=False"):
            onnx_ops.session(tuned, device="cpu")
    else:
        sessions = (onnx_ops.session(file, device="cpu") for file in (tuned, folder / "model.onnx"))
        ours, wanted = (session.run(None, feeds_for(session))[0] for session in sessions)
        np.testing.assert_allclose(ours, wanted, atol=1e-4)
