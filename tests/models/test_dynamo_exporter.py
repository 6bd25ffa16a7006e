"""`export_pretrained` once torch has only its dynamo exporter."""

import functools
from unittest import mock

import numpy as np
import onnx
import pytest
import torch

import onnx_ops
import te_softmax
from onnx_ops.artifact.manifest import Manifest
from support.models import greedy, tiny, tiny_gpt2
from support.paths import open_session
from te_softmax._runtime import private

MODELS = {
    "gpt2": lambda: tiny_gpt2(n_layer=1),
    "llama": lambda: tiny("LlamaForCausalLM", tie_word_embeddings=True),
    "bert": lambda: tiny("BertForMaskedLM", num_hidden_layers=1),
    "roberta": lambda: tiny("RobertaForSequenceClassification", num_hidden_layers=1),
}
each_path = pytest.mark.parametrize("library", [True, False], ids=["library", "stock"])


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    @functools.cache
    def folder_of(name, dynamo=True):
        with (
            mock.patch.object(private, "HAS_TORCHSCRIPT_EXPORTER", not dynamo),
            mock.patch("torch.onnx.export", wraps=torch.onnx.export) as export,
        ):
            folder = te_softmax.export_pretrained(MODELS[name](), tmp_path_factory.mktemp(name))
        assert export.call_args.kwargs["dynamo"] == dynamo
        return folder

    return folder_of


def interface(folder):
    """Each tensor's type and named axes. TorchScript makes up names for the other axes."""
    graph = onnx.load(folder / "model.onnx").graph
    for value in (*graph.input, *graph.output):
        declared = value.type.tensor_type
        axes = ["" if "_dim_" in d.dim_param else d.dim_param for d in declared.shape.dim]
        yield value.name, declared.elem_type, axes


@pytest.mark.parametrize("name", MODELS)
def test_matches_the_model_and_has_the_same_tensors(name, folder_of):
    report = te_softmax.verify_pretrained(folder_of(name), MODELS[name](), device="cpu")
    assert report.ok, report
    assert list(interface(folder_of(name))) == list(interface(folder_of(name, dynamo=False)))


@pytest.mark.parametrize("name", ["gpt2", "llama"])
def test_generates(name, folder_of):
    prompts = [[5, 6, 7], [8]]
    results = onnx_ops.Generator(folder_of(name), device="cpu").generate(prompts, max_new_tokens=6)
    assert [result.token_ids for result in results] == greedy(MODELS[name](), prompts, 6)


@pytest.mark.parametrize("name", ["gpt2", "llama", "bert"])
def test_a_tied_weight_is_stored_once(name, folder_of):
    weights = onnx.load(folder_of(name) / "model.onnx").graph.initializer
    assert sum(len(weight.dims) == 2 and 257 in weight.dims for weight in weights) == 1


@each_path
@pytest.mark.parametrize(("name", "most"), [("bert", 70), ("roberta", 68)])
def test_an_encoder_checks_its_inputs(name, most, library, folder_of):
    session = open_session(folder_of(name) / "model.onnx", "cpu", library=library)

    def run(shape=(2, 4), **changes):
        values = {"input_ids": 7, "attention_mask": 1, "token_type_ids": 0}
        return session.run(None, {k: np.full(shape, v) for k, v in values.items()} | changes)

    run((2, most))
    with pytest.raises(Exception, match=f"at most {most} tokens"):
        run((2, most + 1))
    for other in ("attention_mask", "token_type_ids"):
        with pytest.raises(Exception, match=f"{other} must have the shape of input_ids"):
            run(**{other: np.full((2, 3), 1)})
    for tensor, value, last in [
        ("input_ids", -1, 256),
        ("input_ids", 257, 256),
        ("token_type_ids", 2, 1),
    ]:
        with pytest.raises(Exception, match=f"{tensor} must be from 0 to {last}"):
            run(**{tensor: np.full((2, 4), value)})


@each_path
@pytest.mark.parametrize("name", ["gpt2", "llama"])
def test_a_decoder_checks_its_inputs(name, library, folder_of):
    session = open_session(folder_of(name) / "model.onnx", "cpu", library=library)
    manifest = Manifest.read(folder_of(name))
    feeds = {"input_ids": np.full((2, 4), 7), "position_ids": np.tile(np.arange(4), (2, 1))}
    feeds |= {"attention_mask": np.ones((2, 6), bool), "lengths": np.zeros(2, np.int64)}
    cache = np.zeros((2, manifest.kv_heads, 6, manifest.head_size), np.float32)
    feeds |= dict.fromkeys(manifest.cache_names("past"), cache)
    faults = [("input_ids", -1, 256), ("input_ids", 257, 256)]
    for tensor, value, last in faults + [("position_ids", 192, 191)] * (name == "gpt2"):
        with pytest.raises(Exception, match=f"{tensor} must be from 0 to {last}"):
            session.run(["logits"], feeds | {tensor: np.full((2, 4), value)})


def test_a_failure_of_the_quicker_exporter_costs_only_time(tmp_path):
    export, model = torch.onnx.export, MODELS["gpt2"]()

    def only_dynamo(*args, dynamo, **kwargs):
        if not dynamo:
            raise TypeError("a symbolic lacks an argument")
        return export(*args, dynamo=dynamo, **kwargs)

    with mock.patch("torch.onnx.export", only_dynamo), pytest.warns(match="lacks an argument"):
        folder = te_softmax.export_pretrained(model, tmp_path)
    (result,) = onnx_ops.Generator(folder, device="cpu").generate([[5, 6, 7]], max_new_tokens=6)
    assert [result.token_ids] == greedy(model, [[5, 6, 7]], 6)
