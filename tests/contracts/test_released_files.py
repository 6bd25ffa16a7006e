"""Files that earlier versions exported still load and mean the same. make_fixtures.py adds more."""

import json

import numpy as np
import onnxruntime as ort
import pytest

import onnx_ops
from support import FIXTURES
from support.paths import open_session

pytestmark = pytest.mark.parametrize("fused", [True, False], ids=["library", "stock"])


def each(*patterns):
    paths = sorted(path for pattern in patterns for path in FIXTURES.glob(pattern))
    assert paths
    return pytest.mark.parametrize("file", paths, ids=lambda path: str(path.relative_to(FIXTURES)))


@each("*/*.npz", "*/*/expected.npz")
def test_graphs(file, fused, device):
    model = file.with_name("model.onnx") if file.stem == "expected" else file.with_suffix(".onnx")
    session, tensors = open_session(model, device, library=fused), np.load(file)
    before = onnx_ops.kernel_launches()
    outputs = session.run(None, {arg.name: tensors[arg.name] for arg in session.get_inputs()})
    assert (onnx_ops.kernel_launches() != before) == fused
    for i, actual in enumerate(outputs):
        np.testing.assert_allclose(actual, tensors[f"y{i}"], rtol=0, atol=2e-5, strict=True)


@each("*/*/expected.json")
def test_decoders(file, fused, device):
    expected = json.loads(file.read_text())
    generator = onnx_ops.Generator(file.parent, device=device, fused=fused)
    results = generator.generate(expected["prompts"], max_new_tokens=8)
    assert [result.token_ids for result in results] == expected["token_ids"]


@each("*/*/quantised.json")
def test_quantised_decoders(file, fused, device):
    expected, options = json.loads(file.read_text()), ort.SessionOptions()
    options.add_session_config_entry("session.disable_quant_qdq", "1")
    generator = onnx_ops.Generator(file.parent, device=device, fused=fused, options=options)
    results = generator.generate(expected["prompts"], max_new_tokens=8)
    assert [result.token_ids for result in results] == expected["token_ids"]


@each("*/*/tuned.npz")
def test_tuned_files(file, fused, device):
    if fused and device == "cpu":
        pytest.skip("its layers have no CPU kernel")
    session, tensors = open_session(file.with_suffix(".onnx"), device, library=fused), np.load(file)
    (logits,) = session.run(["logits"], {x.name: tensors[x.name] for x in session.get_inputs()})
    np.testing.assert_allclose(logits, tensors["logits"], rtol=0, atol=2e-5, strict=True)


@each("*/*/vectors.json")
def test_embedders(file, fused, device):
    expected = json.loads(file.read_text())
    encoder = onnx_ops.Encoder(file.parent, device=device, fused=fused)
    np.testing.assert_allclose(encoder.embed(expected["texts"]), expected["vectors"], atol=2e-5)


def test_folder_with_separate_q_k_and_v_and_the_shortest_manifest(fused, device):
    generator = onnx_ops.Generator(FIXTURES / "gpt2-unstacked", device=device, fused=fused)
    results = generator.generate([[5, 9, 20], [1, 2, 3, 4, 5, 6, 7]], max_new_tokens=10)
    assert [result.token_ids for result in results] == [
        [41, 10, 41, 10, 10, 41, 46, 41, 46, 16],
        [46, 16, 52, 32, 46, 46, 16, 46, 46, 11],
    ]
