"""`onnx_ops.session` says what is wrong with a file, a device or its options."""

import onnx.parser
import onnxruntime as ort
import pytest
import torch

import onnx_ops
from onnx_ops.runtime import devices
from support.graphs import handmade

X = torch.zeros(1, 2, 3, 8)


def test_session_errors(tmp_path):
    model = handmade("Softmax", [X])
    with pytest.raises(FileNotFoundError, match="is not a file"):
        onnx_ops.session(tmp_path / "none.onnx")
    with pytest.raises(ValueError, match="'gpu'; expected 'cpu', 'cuda'"):
        onnx_ops.session(model, device="gpu")
    for fused in (True, False):
        with pytest.raises(
            RuntimeError, match=r"cannot run on cuda:99: .*(driver|ordinal|without CUDA|provider)"
        ):
            onnx_ops.session(model, device="cuda:99", fused=fused)


def test_missing_cuda_provider_is_named(monkeypatch):
    monkeypatch.setattr(onnx_ops.runtime.native, "cuda_device", lambda index: "a GPU")
    monkeypatch.setattr(ort, "get_available_providers", lambda: [devices.CPU_PROVIDER])
    with pytest.raises(RuntimeError, match=r"no CUDA provider.*pip install onnxruntime-gpu"):
        onnx_ops.session(handmade("Softmax", [X]), device="cuda")


def test_options_can_be_used_again():
    options, model = ort.SessionOptions(), handmade("Softmax", [X])
    for _ in range(2):
        assert (
            onnx_ops.session(model, options=options).run(None, {"x0": X.numpy()})[0] == 1 / 8
        ).all()
    with pytest.raises(ValueError, match="already hold the library"):
        onnx_ops.session(model, options=options, fused=False)


def test_options_that_a_generator_has_used_find_another_models_weights(exported, tmp_path):
    options = ort.SessionOptions()
    onnx_ops.Generator(exported, device="cpu", options=options)
    model = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["": 18]>
    g () => (float[500] y) { y = Identity(w) }""")
    model.graph.initializer.append(onnx.numpy_helper.from_array(torch.ones(500).numpy(), "w"))
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=True, location="m.data")
    assert onnx_ops.session(tmp_path / "m.onnx", options=options).run(None, {})[0].sum() == 500
