"""An exported model refuses the inputs that it would answer wrongly, and says why."""

import functools

import numpy as np
import onnx
import onnxruntime as ort
import pytest
import torch

import onnx_ops
import te_softmax
from onnx_ops.artifact.manifest import Manifest
from support.models import tiny, tiny_gpt2
from support.paths import open_session

MODELS = {
    "bert": lambda: tiny("BertModel"),
    "distilbert": lambda: tiny("DistilBertForMaskedLM"),
    "roberta": lambda: tiny("RobertaForSequenceClassification", type_vocab_size=1),
    "roberta with types": lambda: tiny("RobertaForTokenClassification"),
    "gpt2": tiny_gpt2,
    "llama": lambda: tiny("LlamaForCausalLM"),
}
ENCODERS, DECODERS = list(MODELS)[:4], list(MODELS)[4:]
each_path = pytest.mark.parametrize("library", [True, False], ids=["library", "stock"])


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    @functools.cache
    def folder_of(name, dtype="float32"):
        folder = tmp_path_factory.mktemp("folder")
        return te_softmax.export_pretrained(MODELS[name](), folder, dtype=dtype)

    return folder_of


def encode(session, shape=(2, 4), **changes):
    feeds = {"input_ids": np.full(shape, 7), "attention_mask": np.full(shape, 1)}
    feeds |= {"token_type_ids": np.full(shape, 0)} | changes
    return session.run(None, {arg.name: feeds[arg.name] for arg in session.get_inputs()})[0]


def holding(value, others=0):
    array = np.full((2, 4), others)
    array[1, 2] = value
    return array


@each_path
@pytest.mark.parametrize("name", ENCODERS)
def test_encoder_refuses(name, library, folder_of, device):
    session = open_session(folder_of(name) / "model.onnx", device, library=library)
    wanted, inputs = encode(session), [arg.name for arg in session.get_inputs()]
    for other in inputs[1:]:
        for shape in [(2, 2), (1, 4), (4, 2), (2, 1), (2, 6), (3, 4), (2, 0)]:
            with pytest.raises(Exception, match=f"{other} must have the shape of input_ids"):
                encode(session, **{other: np.full(shape, 1)})
    for token in (-1, -257, 257, 2**40, -(2**63)):
        with pytest.raises(Exception, match="input_ids must be from 0 to 256"):
            encode(session, input_ids=holding(token))
    for kind in (-1, 2) if "token_type_ids" in inputs else ():
        with pytest.raises(Exception, match="token_type_ids must be from 0 to 1"):
            encode(session, token_type_ids=holding(kind))
    most = 68 if "roberta" in name else 70
    for length in (most + 1, 300):
        with pytest.raises(Exception, match=f"at most {most} tokens"):
            encode(session, (2, length))
    np.testing.assert_array_equal(encode(session), wanted)


@pytest.mark.parametrize("real", [1, 8])
@pytest.mark.parametrize(("token", "kind"), [(-1, 0), (7, -1), (-1, -1)])
@pytest.mark.parametrize("name", ["bert", "roberta with types"])
def test_the_first_broken_rule_is_named(name, token, kind, real, folder_of, device):
    """The graph tells the rules apart by a count, which also holds the real tokens."""
    session = open_session(folder_of(name) / "model.onnx", device, library=True)
    mask = holding(1, others=int(real == 8))
    feeds = {"input_ids": holding(token, 7), "token_type_ids": holding(kind)}
    with pytest.raises(Exception, match=f"{'input_ids' if token < 0 else 'token_type_ids'} must"):
        encode(session, attention_mask=mask, **feeds)


@each_path
@pytest.mark.parametrize("name", ENCODERS)
def test_encoder_takes_the_extremes(name, library, folder_of, device):
    """RoBERTa's padding takes no position, and what lies under padding is never used."""
    session = open_session(folder_of(name) / "model.onnx", device, library=library)
    most, width = (68, 80) if "roberta" in name else (70, 70)
    ids = np.tile([0, 256], (2, width // 2))
    mask = (np.arange(width) < [[most], [3]]).astype(np.int64)
    feeds = {"input_ids": np.where(mask, ids, 1), "attention_mask": mask}
    if len(session.get_inputs()) == 3:
        feeds["token_type_ids"] = ids // 256
    wanted = MODELS[name]().double()(**{k: torch.tensor(v) for k, v in feeds.items()})[0].detach()
    rows = mask > 0 if wanted.dim() == 3 else slice(None)
    np.testing.assert_allclose(encode(session, **feeds)[rows], wanted.numpy()[rows], atol=1e-4)
    feeds["input_ids"][1, 3] = -1
    np.testing.assert_allclose(encode(session, **feeds)[rows], wanted.numpy()[rows], atol=1e-4)


def decode(session, manifest, **changes):
    feeds = {"input_ids": holding(7), "position_ids": np.tile(np.arange(4), (2, 1))}
    feeds |= {"attention_mask": np.ones((2, 6), bool), "lengths": np.zeros(2, np.int64)}
    cache = np.zeros((2, manifest.kv_heads, 6, manifest.head_size), manifest.dtype)
    feeds |= dict.fromkeys(manifest.cache_names("past"), cache)
    return session.run(["logits"], feeds | changes)[0]


@each_path
@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("name", DECODERS)
def test_decoder_fails_on_the_cpu_and_gives_nan_on_cuda(name, dtype, library, folder_of, device):
    folder = folder_of(name, dtype)
    session = open_session(folder / "model.onnx", device, library=library)
    run = functools.partial(decode, session, Manifest.read(folder))
    faults = [("input_ids", -1, 256), ("input_ids", 257, 256)]
    for tensor, value, last in faults + [("position_ids", 192, 191)] * (name == "gpt2"):
        if device == "cpu":
            with pytest.raises(Exception, match=f"{tensor} must be from 0 to {last}"):
                run(**{tensor: holding(value)})
        else:
            logits = run(**{tensor: holding(value)})
            assert np.isfinite(logits[0]).all() and np.isnan(logits[1]).all()


@pytest.mark.parametrize("token", [-1, 257])
def test_every_way_into_a_batch_checks_its_tokens(token, folder_of, device):
    batch = onnx_ops.Generator(folder_of("gpt2"), device=device).new_batch(2, 8)
    for feed, tokens in [
        (batch.start, [[5], [6, token]]),
        (batch.feed_prompts, [[5], [6, token]]),
        (batch.step, [5, token]),
        (batch.feed, [5, token]),
        (batch.extend, holding(token)),
    ]:
        with pytest.raises(ValueError, match=f"a token is {token}; expected ids from 0 to 256"):
            feed(tokens)
        with pytest.raises(ValueError, match="each of the batch's 2 sequences"):
            feed(tokens[:1])


def optimised(folder, device, path):
    options = ort.SessionOptions()
    options.optimized_model_filepath = str(path)
    onnx_ops.session(folder / "model.onnx", device=device, options=options)
    return onnx.load(path).graph


@pytest.mark.parametrize("name", ["bert", "gpt2"])
def test_checks_leave_a_float16_table_as_it_is(name, folder_of, tmp_path):
    graph = optimised(folder_of(name, "float16"), "cpu", tmp_path / "optimised.onnx")
    types = {weight.name: weight.data_type for weight in graph.initializer}
    (lookup,) = [n for n in graph.node if n.op_type == "Gather" and n.input[1] == "input_ids"]
    assert types[lookup.input[0]] == onnx.TensorProto.FLOAT16


@pytest.mark.gpu
@pytest.mark.parametrize("name", MODELS)
def test_checks_copy_nothing_between_host_and_gpu(name, folder_of, tmp_path):
    graph = optimised(folder_of(name, "float16"), "cuda", tmp_path / "optimised.onnx")
    copies = [node.input[0] for node in graph.node if node.op_type.startswith("Memcpy")]
    assert not [value for value in copies if "_check." in value or name in DECODERS]
