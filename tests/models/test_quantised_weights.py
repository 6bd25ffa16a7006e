"""`weights="int8"` and `"int4"`, against the source model."""

import json
import shutil
import warnings

import numpy as np
import onnx
import onnxruntime as ort
import pytest
import torch
import torch.nn.functional as F
import transformers

import onnx_ops
import te_softmax
from onnx_ops.artifact.manifest import Manifest
from onnx_ops.graph import files, rounding
from support.families import family
from support.graphs import failures
from support.models import byte_tokenizer, tiny, tiny_gpt2
from te_softmax.folders.passages import PASSAGES

each_width = pytest.mark.parametrize("weights", ["int8", "int4"])
MODELS = {
    "gpt2": lambda: tiny_gpt2(initializer_range=0.1),
    # No block divides these sizes, and 4-bit rows end in half a byte.
    "odd": lambda: tiny(
        "LlamaForCausalLM", hidden_size=40, intermediate_size=75, initializer_range=0.1
    ),
    "opt": lambda: family("opt"),  # whose products have two axes, a bias and a ReLU
    "masked": lambda: tiny("BertForMaskedLM", initializer_range=0.1),  # a tied head with a bias
    "classifier": lambda: tiny("BertForSequenceClassification", initializer_range=0.1),
    "features": lambda: tiny("BertModel", initializer_range=0.1),
}


def operators_as_run(folder, tmp_path):
    options = ort.SessionOptions()
    options.optimized_model_filepath = str(tmp_path / "optimised.onnx")
    onnx_ops.session(folder / "model.onnx", device="cpu", options=options)
    return [node.op_type for node in onnx.load(tmp_path / "optimised.onnx").graph.node]


def stock_session(folder):
    return ort.InferenceSession(folder / "model.onnx", providers=["CPUExecutionProvider"])


def results(folder, ids, session=None):
    session = session or stock_session(folder)
    manifest, count = Manifest.read(folder), ids.shape[1]
    feeds = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": 0 * ids}
    if manifest.task == "text-generation":
        feeds |= {"attention_mask": ids >= 0, "lengths": np.zeros(len(ids), np.int64)}
        feeds["position_ids"] = np.tile(np.arange(count), (len(ids), 1))
        for name, (heads, size) in manifest.cache_shapes("past").items():
            feeds[name] = np.zeros((len(ids), heads, count, size), manifest.dtype)
    return session.run(None, {x.name: feeds[x.name] for x in session.get_inputs()})[0]


@each_width
@pytest.mark.parametrize("name", MODELS)
def test_is_standard_near_its_source_and_runs_on_quantised_kernels(name, weights, tmp_path):
    model, ids = MODELS[name](), torch.randint(100, (8, 9))
    folder = te_softmax.export_pretrained(model, tmp_path / "out", weights=weights)
    onnx.checker.check_model(folder / "model.onnx", full_check=True)
    with torch.no_grad():
        wanted = model(ids)[0].numpy()
    wanted = wanted[:, -1] if name in ("gpt2", "odd", "opt") else wanted
    error = np.linalg.norm(results(folder, ids.numpy()) - wanted) / np.linalg.norm(wanted)
    assert 1e-4 < error < {"int8": 0.03, "int4": 0.3}[weights]
    operators = operators_as_run(folder, tmp_path)
    assert "MatMulNBits" in operators and "DequantizeLinear" not in operators


@each_width
@pytest.mark.parametrize(
    ("name", "dtype"), [("gpt2", "float16"), ("odd", None), ("features", None)]
)
def test_verifies(name, dtype, weights, device, tmp_path):
    model = MODELS[name]()
    te_softmax.export_pretrained(model, tmp_path, dtype=dtype, weights=weights)
    report = te_softmax.verify_pretrained(tmp_path, model, device=device)
    assert report and {row.path for row in report.rows} == {"standard", "fused", "source"}, str(
        report
    )
    assert report.quality.text == "random tokens" and str(report.quality) in str(report)


@pytest.fixture(scope="module")
def int4(tmp_path_factory):
    folder, said = tmp_path_factory.mktemp("int4"), []
    options = {"tokenizer": byte_tokenizer(), "verify": True, "progress": said.append}
    return te_softmax.export_pretrained(MODELS["gpt2"](), folder, weights="int4", **options), said


def test_what_is_stored_in_how_many_bits(int4):
    stored = onnx.load(int4[0] / "model.onnx").graph.initializer
    kinds = {(tuple(t.dims), t.data_type) for t in stored if len(t.dims) == 2 and min(t.dims) > 8}
    kind = onnx.TensorProto
    layers = [(64, 192), (64, 64), (64, 256), (256, 64)]
    tables = {((257, 64), kind.INT8), ((192, 64), kind.FLOAT)}
    assert kinds == tables | {(shape, kind.UINT4) for shape in layers}
    assert sum(t.data_type == kind.INT8 for t in stored) == 1  # the head is tied


def test_the_reported_figures_are_true(int4):
    (folder, said), model = int4, MODELS["gpt2"]()
    ids = np.array([byte_tokenizer().encode(" ".join(text))[:128] for text in PASSAGES])
    session = stock_session(folder)
    steps = [results(folder, ids[:, : n + 1], session) for n in range(128)]
    ours = torch.from_numpy(np.stack(steps, 1))
    with torch.no_grad():
        wanted = model(torch.from_numpy(ids)).logits
    divergence = F.kl_div(ours.log_softmax(2), wanted.softmax(2), reduction="sum") / ids.size
    equal = (ours.argmax(2) == wanted.argmax(2)).float().mean()
    quality = Manifest.read(folder).quality
    assert quality.text == "English text"
    assert quality.divergence == pytest.approx(float(divergence), rel=0.02)
    assert quality.equal_top == pytest.approx(float(equal), abs=0.02)
    size = (folder / "model.onnx").stat().st_size / 1e6
    assert f"The model takes {size:.1f} MB. {quality}" in said


def test_verify_notices_another_source(int4):
    other = MODELS["gpt2"]()
    other.transformer.h[0].mlp.c_fc.weight.data.normal_(0, 0.1)
    report = te_softmax.verify_pretrained(int4[0], other, device="cpu", max_length=20)
    assert [row.path for row in report.rows if not row.ok] == ["source"]


def test_verify_notices_a_difference_that_only_long_inputs_show(tmp_path):
    settings = {"max_position_embeddings": 400, "initializer_range": 0.2}
    ours, other = (tiny("MistralForCausalLM", sliding_window=n, **settings) for n in (130, None))
    te_softmax.export_pretrained(ours, tmp_path, weights="int8")
    assert te_softmax.verify_pretrained(tmp_path, ours, device="cpu")
    report = te_softmax.verify_pretrained(tmp_path, other, device="cpu")
    assert failures(report) == {("400 tokens", "standard")}


def test_a_ruined_model_is_pointed_out_and_does_not_verify(tmp_path, monkeypatch):
    rounded, model = rounding.rounded, tiny_gpt2()
    monkeypatch.setattr(rounding, "rounded", lambda matrix, *rest: rounded(matrix[::-1], *rest))
    with pytest.warns(UserWarning, match="quantising has ruined this model"):
        te_softmax.export_pretrained(model, tmp_path, weights="int8")
    report = te_softmax.verify_pretrained(tmp_path, model, device="cpu", max_length=20)
    assert ("random tokens", "source") in failures(report)


def test_a_single_score_is_measured_against_its_spread(tmp_path):
    model, errors = tiny("BertForSequenceClassification", num_labels=1), []
    for bias in (0, 30):
        model.classifier.bias.data.fill_(bias)
        folder = te_softmax.export_pretrained(model, tmp_path, weights="int4")
        errors.append(Manifest.read(folder).quality.error)
    assert 0.05 < errors[0] == pytest.approx(errors[1], rel=1e-3)


def test_only_the_head_keeps_8_bits_for_being_as_wide_as_the_vocabulary(tmp_path):
    ends = {"bos_token_id": 0, "eos_token_id": list(range(48))}
    model = tiny("LlamaForCausalLM", vocab_size=48, **ends)
    te_softmax.export_pretrained(model, tmp_path, weights="int4")
    stored = onnx.load(tmp_path / "model.onnx").graph.initializer
    names = [t.name.split(".")[-3] for t in stored if t.data_type == onnx.TensorProto.INT8]
    assert sorted(names) == ["embed_tokens", "lm_head"]


def test_a_bad_id_is_still_named(int4):
    for token in (-1, 257):
        with pytest.raises(Exception, match="input_ids must be from 0 to 256"):
            results(int4[0], np.array([[token]]))


def test_inlined(int4, run, tmp_path):
    run("inline", int4[0], tmp_path / "inlined")
    ids = np.arange(12).reshape(2, 6)
    np.testing.assert_array_equal(results(tmp_path / "inlined", ids), results(int4[0], ids))


@pytest.mark.parametrize(("largest", "has_data"), [(200_000, False), (1000, True)])
def test_weights_beside_the_file(largest, has_data, int4, tmp_path, monkeypatch):
    monkeypatch.setattr(files, "_LARGEST_INSIDE", largest)
    te_softmax.export_pretrained(MODELS["gpt2"](), tmp_path, weights="int4")
    names = {"model.onnx", "te_softmax.json", *["model.onnx.data"] * has_data}
    assert {path.name for path in tmp_path.iterdir()} == names
    ids = np.arange(12).reshape(2, 6)
    np.testing.assert_array_equal(results(tmp_path, ids), results(int4[0], ids))


class Own(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.qkv = torch.nn.Embedding(50, 32), torch.nn.Linear(32, 96)
        self.mix = torch.nn.Parameter(torch.randn(32, 32) / 8)

    def forward(self, input_ids, position_ids):
        q, k, v = self.qkv(self.words(input_ids) + position_ids[..., None] / 9)[:, None].chunk(3, 3)
        x = F.scaled_dot_product_attention(q, k, v, is_causal=True)[:, 0]
        return x @ self.mix.tanh() @ self.words.weight.T


def test_an_own_decoder_and_a_matrix_that_cannot_be_quantised(tmp_path):
    with pytest.warns(UserWarning, match="1 of the matrices, such as .*mix, keep all their bits"):
        folder = te_softmax.export_decoder(Own(), tmp_path / "a", max_positions=20, weights="int8")
    assert 0 < Manifest.read(folder).quality.divergence < 1e-3
    assert operators_as_run(folder, tmp_path).count("MatMulNBits") == 2


def test_layers_that_share_their_matrices_keep_them(tmp_path):
    with pytest.warns(UserWarning, match="6 of the matrices"):
        folder = te_softmax.export_pretrained(family("albert"), tmp_path / "a", weights="int8")
    assert "DequantizeLinear" not in operators_as_run(folder, tmp_path)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weights": "int2"}, "expected 'int8', 'int4' or None"),
        ({"weights": torch.int8}, "expected 'int8', 'int4' or None"),
        ({"weights": "int8", "dtype": "bfloat16"}, "needs a dtype of float32 or float16"),
    ],
)
def test_refused_settings(options, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        te_softmax.export_pretrained("no such model", tmp_path, **options)
    with pytest.raises(ValueError, match=message):
        te_softmax.export_decoder(Own(), tmp_path, max_positions=20, **options)


def test_a_weight_that_is_not_finite_is_refused(tmp_path):
    model = MODELS["features"]()
    model.embeddings.word_embeddings.weight.data[255] = torch.inf
    with pytest.raises(ValueError, match=r"word_embeddings\.weight: it holds inf"):
        te_softmax.export_pretrained(model, tmp_path / "out", weights="int8")
    assert not list(tmp_path.iterdir())


def test_a_quantised_checkpoint_is_refused(checkpoint, tmp_path):
    config = transformers.AutoConfig.from_pretrained(checkpoint)
    config.quantization_config = {"quant_method": "gptq", "bits": 4}
    config.save_pretrained(checkpoint)
    with pytest.raises(ValueError, match=r"quantised\. Export the checkpoint .* weights="):
        te_softmax.export_pretrained(checkpoint, tmp_path / "out", weights="int4")


def test_an_old_runtime_is_pointed_out(int4, monkeypatch):
    with warnings.catch_warnings(action="error"):
        onnx_ops.Generator(int4[0], device="cpu")
    monkeypatch.setattr(ort, "__version__", "1.24.1")
    with pytest.warns(UserWarning, match="upgrade it to 1.25"):
        onnx_ops.Generator(int4[0], device="cpu")


@pytest.mark.parametrize(
    "change", [{"weights": "int3"}, {"quality": 3}, {"quality": {"text": "", "cosine": "1"}}]
)
def test_a_damaged_manifest(change, int4, tmp_path):
    path = shutil.copytree(int4[0], tmp_path / "copy") / "te_softmax.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(ValueError, match="is damaged"):
        Manifest.read(path.parent)


def test_the_commands(checkpoint, run, tmp_path):
    printed = run("export", checkpoint, tmp_path / "out", "--weights", "int4", "--json")
    manifest = json.loads(printed.out)["manifest"]
    assert manifest["weights"] == "int4" and "KL divergence" in printed.err
    checked = run("verify", tmp_path / "out", "--max-length", 20, "--device", "cpu", "--json")
    assert json.loads(checked.out)["quality"] == pytest.approx(manifest["quality"])

    def generate(*arguments, status=0):
        return run("generate", *arguments, "--prompt", "a", "--device", "cpu", status=status)

    wanted = generate(tmp_path / "out").out
    assert generate(checkpoint).out != generate(checkpoint, "--weights", "int4").out == wanted
    refusal = generate(tmp_path / "out", "--weights", "int8", status=1).err
    assert "was exported as int4; leave --weights out" in refusal
