"""`fuse` on files from before opset 14, and on those that ONNX's converter has brought up."""

import huggingface_hub
import numpy as np
import onnx
import onnx.parser
import onnx.printer
import pytest
import torch

import onnx_ops
from support.fusion import assert_equal_results, check_stock_export, fused
from support.models import tiny
from support.paths import open_session

X = torch.randn(2, 3, 4, 4, generator=torch.Generator().manual_seed(0))


def text(model):
    return onnx.printer.to_text(model.graph)


def handmade(opset, softmax="Softmax<axis=3>", ending="y = Identity(out)", ir_version=6):
    model = onnx.parser.parse_model(f"""
        <ir_version: {ir_version}, opset_import: ["" : {opset}], metadata_props: ["by": "hand"]>
        g (float[batch, 3, 4, 4] x0) => (float[?, ?, ?, ?] y) {{
            scores = MatMul(x0, x0)
            weights = {softmax}(scores)
            out = MatMul(weights, x0)
            {ending}
        }}""")
    return model.SerializeToString()


@pytest.mark.parametrize("opset", [11, 13])
def test_every_layer_of_a_stock_export(opset):
    model = tiny("BertModel")
    model.set_attn_implementation("eager")
    check_stock_export(model, 1e-5, opset_version=opset)


@pytest.mark.parametrize("opset", range(7, 14))
def test_the_rest_of_the_file_is_kept(opset):
    original = handmade(opset, ending="y = LogSoftmax<axis=2>(out)")
    result, outcomes = fused(original)
    assert [str(outcome) for outcome in outcomes] == ["Softmax of weights: fused"]
    assert_equal_results(original, result, [X], 1e-5)
    before = onnx.load_from_string(original)
    assert result.metadata_props == before.metadata_props
    assert (result.graph.input, result.graph.output) == (before.graph.input, before.graph.output)


@pytest.mark.parametrize("softmax", ["Softmax", "Softmax<axis=2>"])
def test_an_old_softmax_spans_every_axis_from_its_own(softmax):
    original = handmade(11, softmax)
    result, (outcome,) = fused(original)
    assert outcome.reason == "it is not over the last axis"
    assert text(result) == text(onnx.load_from_string(original))
    assert result.opset_import[0].version == 11


@pytest.mark.parametrize(
    ("softmax", "reason"),
    [
        ("axis=3>(scores) w = Softmax(flat)", None),
        ("axis=-1>(scores) w = Softmax<axis=1>(flat)", None),
        ("axis=2>(scores) w = Softmax(flat)", "not over the last axis"),
        ("axis=3>(scores) w = Softmax<axis=0>(flat)", "not over the last axis"),
    ],
)
def test_a_file_that_was_converted_before(softmax, reason):
    original = onnx.parser.parse_model(f"""
        <ir_version: 8, opset_import: ["" : 14]>
        g (float[batch, 3, 4, 4] x0) => (float[batch, 3, 4, 4] y) {{
            scores = MatMul(x0, x0)
            shape = Shape(scores)
            flat = Flatten<{softmax}
            weights = Reshape(w, shape)
            y = MatMul(weights, x0)
        }}""").SerializeToString()
    result, (outcome,) = fused(original)
    assert outcome.reason == (reason and f"it is {reason}")
    assert_equal_results(original, result, [X], 1e-5)


@pytest.mark.parametrize("version", [onnx.__version__, "1.19.0"])
@pytest.mark.parametrize(
    "ending",
    [
        "y = Hardmax(out)",
        's = Constant<value = float[4] {1, 1, 1.7, 2.5}>() y = Resize<mode = "linear">(out, s)',
    ],
    ids=["Hardmax", "Resize"],
)
def test_operators_that_changed_their_meaning(ending, version, monkeypatch):
    monkeypatch.setattr(onnx, "__version__", version)
    original = handmade(10, ending=ending)
    result, (outcome,) = fused(original)
    if tuple(map(int, version.split(".")[:2])) >= (1, 24):
        assert outcome.fused
    else:
        assert outcome.reason.endswith("run `pip install 'onnx>=1.24'`")
    assert_equal_results(original, result, [X], 1e-5)


def test_a_file_that_cannot_be_converted():
    outcomes, original = [], onnx.load_from_string(handmade(11, ending="y = Unheard(out)"))
    assert text(onnx_ops.fuse(original, report=outcomes.append)) == text(original)
    assert "opset is 11, and cannot be converted to 15: " in outcomes[0].reason


def test_weights_that_the_oldest_files_list_as_inputs_do_not_become_inputs():
    model = onnx.load_from_string(handmade(8, ending="y = MatMul(out, w)", ir_version=3))
    model.graph.initializer.append(onnx.numpy_helper.from_array(torch.randn(4, 99).numpy(), "w"))
    model.graph.input.append(onnx.helper.make_tensor_value_info("w", 1, [4, 99]))
    result, (outcome,) = fused(model.SerializeToString())
    assert outcome.fused and [value.name for value in result.graph.input] == ["x0"]
    assert_equal_results(model.SerializeToString(), result, [X], 1e-5)


@pytest.mark.download
def test_a_published_file(run, tmp_path):
    source = huggingface_hub.hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    assert "Fused 6 of 6" in run("fuse", source, tmp_path / "out.onnx").out
    ids = torch.randint(30000, (3, 40)).numpy()
    mask = (np.arange(40) < np.array([[40], [17], [1]])).astype(np.int64)
    feeds = {"input_ids": ids, "attention_mask": mask, "token_type_ids": ids % 2}
    (wanted,) = open_session(source, "cpu", library=False).run(None, feeds)
    for library in (True, False):
        (actual,) = open_session(tmp_path / "out.onnx", "cpu", library=library).run(None, feeds)
        np.testing.assert_allclose(actual, wanted, atol=2e-5, rtol=0)
