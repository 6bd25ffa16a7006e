"""The `inline` command, and its files in a runtime that has no local functions."""

import json
import os
import shutil
import subprocess
import sys

import numpy as np
import onnx
import pytest
import torch

import onnx_ops
import te_softmax
from onnx_ops.artifact.manifest import Manifest
from support.graphs import handmade
from support.models import tiny


def assert_is_standard(path):
    model = onnx.load(path)
    onnx.checker.check_model(model)
    assert not model.functions and [opset.domain for opset in model.opset_import] == [""]
    assert {node.domain for node in model.graph.node} == {""}


@pytest.mark.parametrize("in_place", [False, True], ids=["copy", "in place"])
def test_a_folder_still_generates(in_place, exported, run, tmp_path, device):
    source = shutil.copytree(exported, tmp_path / "source")
    (source / "LICENSE").write_text("Mine")
    target = source if in_place else tmp_path / "new" / "target"
    answer = json.loads(run("inline", source, target, "--json").out)
    assert answer == {"ok": True, "folder": str(target)}
    assert_is_standard(target / "model.onnx")
    assert sorted(os.listdir(target)) == sorted([*os.listdir(exported), "LICENSE"])
    wanted = onnx_ops.Generator(exported, device="cpu").generate(["abc", "d"])
    with pytest.warns(UserWarning, match="each request runs by itself"):
        generator = onnx_ops.Generator(target, device=device, prompt_chunk=2)
    assert generator.generate(["abc", "d"]) == wanted


def test_without_torch_or_onnxscript(exported, tmp_path):
    program = (
        "import sys, runpy; sys.modules.update(torch=None, onnxscript=None);"
        "runpy.run_module('onnx_ops', run_name='__main__')"
    )
    arguments = ["inline", exported / "model.onnx", tmp_path / "out.onnx"]
    subprocess.run([sys.executable, "-c", program, *arguments], check=True)
    assert_is_standard(tmp_path / "out.onnx")
    arguments = ["fuse", tmp_path / "out.onnx", tmp_path / "fused.onnx"]
    subprocess.run([sys.executable, "-c", program, *arguments], check=True)


def test_wrong_paths(exported, run, tmp_path):
    for source, target, message in [
        (tmp_path / "missing", tmp_path / "out.onnx", "is not a file"),
        (tmp_path, tmp_path / "out", "is not an exported folder"),
        (exported, tmp_path / "out.onnx", "give two folders"),
        (exported / "model.onnx", tmp_path, "give a file name"),
        (exported / "tokenizer.json", tmp_path / "out.onnx", "is not an ONNX model"),
    ]:
        assert message in run("inline", source, target, status=1).err
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize("kind", ["encoder", "decoder"])
def test_openvino(kind, exported, run, tmp_path):
    openvino = pytest.importorskip("openvino")
    ids, mask = torch.randint(200, (2, 5)).numpy(), np.array([[1] * 5, [1, 1, 1, 0, 0]])
    if kind == "encoder":
        folder = te_softmax.export_pretrained(tiny("BertModel"), tmp_path / "bert", verify=False)
        feeds = {"input_ids": ids, "attention_mask": mask, "token_type_ids": ids % 2}
    else:
        folder, manifest = exported, Manifest.read(exported)
        shape = 2, manifest.kv_heads, 8, manifest.head_size
        feeds = {name: torch.randn(shape).numpy() for name in manifest.cache_names("past")}
        feeds |= {"input_ids": ids, "lengths": np.array([0, 3])}
        feeds["position_ids"] = np.arange(5) + np.array([[0], [2]])
        feeds["attention_mask"] = np.arange(8) >= np.array([[0], [1]])
    session = onnx_ops.session(folder / "model.onnx", device="cpu")
    with pytest.raises(RuntimeError, match="te_softmax"):
        openvino.Core().read_model(folder / "model.onnx")
    run("inline", folder, tmp_path / "out")
    settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": 1}
    compiled = openvino.Core().compile_model(tmp_path / "out" / "model.onnx", "CPU", settings)
    actual = compiled(feeds)
    for output, wanted in zip(session.get_outputs(), session.run(None, feeds), strict=True):
        np.testing.assert_allclose(actual[output.name], wanted, atol=2e-5, rtol=0)


def test_inline_names_an_unknown_operator():
    model = onnx.load_from_string(handmade("Softmax", [torch.zeros(1, 2, 3, 8)]))
    model.graph.node[0].op_type = "Future"
    with pytest.raises(ValueError, match=r"te_softmax\.Future.*upgrade"):
        onnx_ops.inline(model)
