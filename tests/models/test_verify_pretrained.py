"""`verify_pretrained` and its command pass a faithful folder, and fail any other."""

import onnx
import pytest

import te_softmax
from onnx_ops.cli.program import main
from support.graphs import failures, setting, tamper
from support.models import tiny, tiny_gpt2
from te_softmax.folders.trace import Trace
from te_softmax.huggingface.folder import export_folder
from te_softmax.huggingface.verification import verify_folder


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


@pytest.fixture
def export_checkpoint(tmp_path):
    def make(model, *options):
        model.save_pretrained(tmp_path / "checkpoint")
        assert main(["export", str(tmp_path / "checkpoint"), str(tmp_path / "out"), *options]) == 0
        return tmp_path / "out"

    return make


@pytest.mark.parametrize("dtype_name", ["fp32", "fp16"])
def test_command_catches_a_lost_mask(dtype_name, export_checkpoint, device, capsys):
    folder = export_checkpoint(
        tiny("LlamaForCausalLM", initializer_range=0.02), "--dtype", dtype_name
    )
    assert main(["verify", str(folder), "--device", device]) == 0
    printed = capsys.readouterr().out
    for case in ("left padding", "right padding", "batch 1", "empty past", "chunked", "70 tokens"):
        assert case in printed
    assert printed.endswith("All 16 match the source model.\n")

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
def test_each_path_is_checked(make, change, path, export_checkpoint):
    folder = export_checkpoint(make())
    tamper(folder / "model.onnx", change)
    assert {row[1] for row in failures(te_softmax.verify_pretrained(folder, device="cpu"))} == {
        path
    }


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (setting("window_left", -1), "its graph does not match the model"),
        (looking_ahead_in_the_fallback, "MISMATCH"),
    ],
)
def test_export_keeps_the_old_folder_if_its_proof_or_quick_check_fails(
    change, message, export_checkpoint, monkeypatch, capsys
):
    folder = export_checkpoint(tiny("MistralForCausalLM", sliding_window=4))
    before, faithful = {path: path.read_bytes() for path in folder.iterdir()}, Trace.write

    def write(trace, path):
        faithful(trace, path)
        tamper(path, change)

    monkeypatch.setattr(Trace, "write", write)
    assert main(["export", str(folder.parent / "checkpoint"), str(folder)]) == 1
    assert message in capsys.readouterr().err
    assert {path: path.read_bytes() for path in folder.iterdir()} == before


def test_folder_needs_its_own_source(tmp_path):
    folder = te_softmax.export_pretrained(tiny_gpt2(), tmp_path)
    with pytest.raises(ValueError, match="does not record its source"):
        te_softmax.verify_pretrained(folder)
    with pytest.raises(ValueError, match="'gpt2' of 2 layers"):
        te_softmax.verify_pretrained(folder, tiny("LlamaForCausalLM"))
    assert not te_softmax.verify_pretrained(folder, tiny_gpt2(initializer_range=0.29), max_length=9)


def test_the_functions_of_the_first_release_take_the_same_arguments(tmp_path):
    model, common = tiny("BertModel", num_hidden_layers=1), {"trust_remote_code": False}
    common["progress"] = print
    settings = {"dtype_or_name": None, "tokenizer": None, "task": None, "verify": False}
    folder = export_folder(name_or_model=model, out_dir=tmp_path, **settings, **common)
    assert verify_folder(folder=folder, source=model, device="cpu", longest=8, **common).ok
