"""`Encoder` and `te-softmax embed`, against sentence-transformers."""

import json
import subprocess
import sys

import numpy as np
import pytest
import tokenizers
import torch
import transformers

import onnx_ops
import te_softmax
from onnx_ops.embedding import encoder as encoder_module
from support.models import byte_tokenizer, tiny

st = pytest.importorskip("sentence_transformers")
modules = pytest.importorskip("sentence_transformers.sentence_transformer.modules")
TEXTS = ["Hello", "", "A Longer text, é😀. " * 40, " ", "short", "Two words", "Hello"]
PROMPTS = {"query": "query: ", "document": "passage: "}


def save_transformer(folder, name="BertModel", **changes):
    tokenizer = byte_tokenizer()
    tokenizer.pad_token = tokenizer.eos_token
    end, specials = tokenizer.eos_token, [(tokenizer.eos_token, 256)]
    tokenizer.backend_tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        f"{end} $A {end}", f"{end} $A {end} $B:1 {end}:1", specials
    )
    for part in (tiny(name, **changes), tokenizer):
        part.save_pretrained(folder)
    return str(folder)


def checkpoint_of(folder, *rest, **options):
    first = modules.Transformer(save_transformer(folder / "bare"), max_seq_length=50)
    st.SentenceTransformer(modules=[first, *rest], device="cpu", **options).save(
        str(folder / "source"), create_model_card=False
    )
    return folder / "source"


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


PIPELINES = {
    "every mode": lambda: [modules.Pooling(32, modules.Pooling.POOLING_MODES)],
    "without the prompt": lambda: [modules.Pooling(32, modules.Pooling.POOLING_MODES, False)],
    "layers": lambda: [
        modules.Pooling(32, "cls"),
        modules.Dense(32, 20),
        modules.Dropout(),
        modules.Dense(20, 12, False, torch.nn.GELU(), use_residual=True),
        modules.LayerNorm(12),
        modules.Normalize(),
    ],
}


@pytest.mark.parametrize("name", PIPELINES)
def test_follows_the_modules(name, device, tmp_path):
    source = checkpoint_of(
        tmp_path, *PIPELINES[name](), prompts=PROMPTS, default_prompt_name="query"
    )
    theirs = st.SentenceTransformer(str(source), device="cpu")
    folder = te_softmax.export_pretrained(source, tmp_path / "out")
    for settings, options in [
        ({}, {}),
        ({"fused": False}, {"prompt_name": "document"}),
        ({"batch_tokens": 30}, {"prompt": ""}),
    ]:
        ours = onnx_ops.Encoder(folder, device=device, **settings).embed(iter(TEXTS), **options)
        assert ours.dtype == np.float32
        np.testing.assert_allclose(ours, theirs.encode(TEXTS, **options), atol=1e-4)


def test_settings_of_older_checkpoints(tmp_path):
    source = checkpoint_of(tmp_path, modules.Pooling(32), truncate_dim=9)
    (source / "sentence_bert_config.json").write_text('{"max_seq_length":20,"do_lower_case":true}')
    old = {"word_embedding_dimension": 32, "pooling_mode_max_tokens": True}
    (source / "1_Pooling/config.json").write_text(json.dumps(old))
    encoder = onnx_ops.Encoder(te_softmax.export_pretrained(source, tmp_path / "out"), device="cpu")
    wanted = st.SentenceTransformer(str(source), device="cpu").encode(TEXTS)
    np.testing.assert_allclose(encoder.embed(TEXTS), wanted, atol=1e-4)
    assert encoder.embed([]).shape == (0, 9) and encoder.max_length == 20


def assert_embeds_as(theirs, source, out):
    ours = onnx_ops.Encoder(te_softmax.export_pretrained(source, out), device="cpu")
    np.testing.assert_allclose(ours.embed(TEXTS), theirs.encode(TEXTS), atol=1e-4)


def test_a_transformer_in_a_folder_of_its_own(tmp_path):
    source = checkpoint_of(tmp_path, modules.Pooling(32, "cls"))
    (source / "0_Transformer").mkdir()
    for pattern in ("config.json", "model.*", "tokenizer*", "sentence_bert*"):
        for file in list(source.glob(pattern)):
            file.rename(source / "0_Transformer" / file.name)
    listed = source / "modules.json"
    listed.write_text(listed.read_text().replace('"path": ""', '"path": "0_Transformer"'))
    assert_embeds_as(st.SentenceTransformer(str(source), device="cpu"), source, tmp_path / "out")


def test_an_adapter_keeps_the_modules_of_its_base(tmp_path):
    peft = pytest.importorskip("peft")
    source = checkpoint_of(tmp_path, modules.Pooling(32, "cls"), modules.Normalize())
    theirs = st.SentenceTransformer(str(source), device="cpu")
    config = peft.LoraConfig(r=2, init_lora_weights=False)
    peft.get_peft_model(theirs[0].auto_model, config).save_pretrained(tmp_path / "adapter")
    assert_embeds_as(theirs, tmp_path / "adapter", tmp_path / "out")


def test_a_classifier_trained_from_an_embedder(tmp_path):
    source, task = checkpoint_of(tmp_path, modules.Pooling(32)), "sequence-classification"
    (model := tiny("BertForSequenceClassification")).save_pretrained(source)
    folder = te_softmax.export_pretrained(source, tmp_path / "out", task=task)
    wanted = model(**transformers.AutoTokenizer.from_pretrained(source)("Hi", return_tensors="pt"))
    actual = onnx_ops.Encoder(folder, device="cpu").logits(["Hi"])
    np.testing.assert_allclose(actual, wanted.logits.detach(), atol=1e-4)


def test_loaded_models_do_not_say_how_they_pool(tmp_path):
    theirs = st.SentenceTransformer(str(checkpoint_of(tmp_path, modules.Pooling(32, "cls"))))
    with pytest.raises(TypeError, match=r"call its save\(folder\)"):
        te_softmax.export_pretrained(theirs, tmp_path / "out")
    te_softmax.export_pretrained(tiny("BertModel"), tmp_path / "out", tokenizer=theirs.tokenizer)
    with pytest.warns(UserWarning, match="exported from a loaded model.*'mean'"):
        onnx_ops.Encoder(tmp_path / "out", device="cpu")


@pytest.mark.parametrize("name", ["BertForMaskedLM", "Qwen3ForCausalLM"])
def test_a_checkpoint_without_modules(name, tmp_path):
    source = save_transformer(tmp_path / "source", name)
    folder = te_softmax.export_pretrained(source, tmp_path / "out", task="features")
    wanted = st.SentenceTransformer(source, device="cpu").encode(TEXTS)
    np.testing.assert_allclose(
        onnx_ops.Encoder(folder, device="cpu").embed(TEXTS), wanted, atol=1e-4
    )


@pytest.mark.parametrize(
    ("file", "old", "new", "message"),
    [
        ("modules.json", ".Normalize", ".CNN", "has the module .*CNN"),
        ("1_Pooling/config.json", '"mean"', '"median"', "pools by 'median'"),
        ("sentence_bert_config.json", "{", '{"query_length": 5,', "query_length=5"),
    ],
)
def test_what_is_not_known_is_refused(file, old, new, message, tmp_path):
    source = checkpoint_of(tmp_path, modules.Pooling(32), modules.Normalize())
    (source / file).write_text((source / file).read_text().replace(old, new, 1))
    with pytest.warns(UserWarning, match=message):
        folder = te_softmax.export_pretrained(source, tmp_path / "out")
    with pytest.raises(ValueError, match=message):
        onnx_ops.Encoder(folder)


@pytest.mark.parametrize("types", [[], ["token_type_ids"]])
def test_logits_of_texts_and_pairs(types, device, tmp_path, run):
    source = save_transformer(tmp_path / "source", "BertForSequenceClassification", num_labels=3)
    names = ["input_ids", "attention_mask", *types]
    edit(tmp_path / "source/tokenizer_config.json", model_input_names=names)
    encoder = onnx_ops.Encoder(te_softmax.export_pretrained(source, tmp_path / "o"), device=device)
    pairs, theirs = [("Why " * 30, text) for text in TEXTS], st.CrossEncoder(source, device="cpu")
    wanted = theirs.predict(pairs, activation_fn=torch.nn.Identity())
    np.testing.assert_allclose(encoder.logits(pairs), wanted, atol=1e-4)
    alone = theirs.model(
        **transformers.AutoTokenizer.from_pretrained(source)(["Hi"], return_tensors="pt")
    )
    np.testing.assert_allclose(encoder.logits(["Hi"]), alone.logits.detach(), atol=1e-4)
    printed = run("embed", tmp_path / "o", "--query", "Why " * 30, "--text", *TEXTS, "--json").out
    np.testing.assert_allclose(json.loads(printed)["logits"], wanted, atol=1e-4)
    with pytest.raises(ValueError, match="call logits"):
        encoder.embed(["Hi"])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    place = tmp_path_factory.mktemp("embedding")
    source = checkpoint_of(place, modules.Pooling(32), modules.Normalize(), prompts=PROMPTS)
    return te_softmax.export_pretrained(source, place / "out")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda e: e.embed("one text"), "pass a list"),
        (lambda e: e.embed(["a", None]), "text 1 is None"),
        (lambda e: e.embed([("a", "b")]), "expected a text$"),
        (lambda e: e.embed(["\ud800"]), "not valid Unicode"),
        (lambda e: e.embed(["a"], prompt_name="title"), "only 'document', 'query'"),
        (lambda e: e.logits(["a"]), "call embed"),
    ],
)
def test_bad_input(call, message, folder):
    with pytest.raises((TypeError, ValueError), match=message):
        call(onnx_ops.Encoder(folder, device="cpu"))


def test_other_folders_and_lengths(folder, exported, tmp_path):
    with pytest.raises(ValueError, match="is for text-generation"):
        onnx_ops.Encoder(exported)
    with pytest.raises(ValueError, match="from 3 to 70"):
        onnx_ops.Encoder(folder, max_length=71)
    short, whole = (onnx_ops.Encoder(folder, device="cpu", max_length=n) for n in (5, None))
    np.testing.assert_allclose(short.embed(["abcdef" * 10**6]), whole.embed(["abc"]), atol=1e-6)
    old = te_softmax.export_pretrained(tiny("BertModel"), tmp_path, tokenizer=byte_tokenizer())
    edit(old / "te_softmax.json", sentences=None)
    with pytest.warns(UserWarning, match="does not record how its checkpoint pools"):
        assert not onnx_ops.Encoder(old, device="cpu").embed([""]).any()


def test_the_command_keeps_a_row_for_each_line(folder, tmp_path, run, monkeypatch):
    wanted = onnx_ops.Encoder(folder, device="cpu").embed(
        ["One", "", " é\u2028x"], prompt_name="query"
    )
    (tmp_path / "texts").write_text("One\r\n\r\n é\u2028x\r\n", "utf-16", newline="")
    given = "--texts-file", tmp_path / "texts", "--prompt-name", "query", "--device", "cpu"
    monkeypatch.setattr(encoder_module, "_QUIET_SECONDS", 0)
    printed = run("embed", folder, *given)
    np.testing.assert_array_equal([json.loads(line) for line in printed.out.splitlines()], wanted)
    assert "3/3" in printed.err
    monkeypatch.setenv("TE_SOFTMAX_CACHE", str(tmp_path / "cache"))
    run("embed", folder.with_name("source"), *given, "--output", tmp_path / "v.npy")
    np.testing.assert_array_equal(np.load(tmp_path / "v.npy"), wanted)
    assert ".npy" in run("embed", folder, *given, "--output", tmp_path / "texts", status=1).err


def test_the_command_says_what_is_unfused(folder, run, monkeypatch):
    given = "embed", folder, "--text", "One", "--device", "cpu"
    assert json.loads(run(*given, "--json").out)["unfused"] == {}
    monkeypatch.setattr(
        onnx_ops.Encoder, "unfused", property(lambda _: {"Mul": 2}, lambda *_: None), False
    )
    assert "Unfused between attention nodes: 2 Mul" in run(*given).err


def test_needs_no_torch(folder):
    program = "import sys; sys.modules['torch'] = sys.modules['transformers'] = None; "
    program += "from onnx_ops.cli.program import main; sys.exit(main())"
    command = [sys.executable, "-c", program, "embed", folder, "--text", "Hi", "--device", "cpu"]
    assert len(json.loads(subprocess.check_output(command))) == 32


STORY = " ".join(f"On day {n} the ship sailed {3 * n} miles to the north." for n in range(90))
REAL_TEXTS = ["How far did the ship sail?", "", STORY, STORY[:300], "Ünïcödé, 中文 and 😀", "  "]


@pytest.mark.download
@pytest.mark.parametrize(
    "name",
    [
        "sentence-transformers/all-MiniLM-L6-v2",
        pytest.param("sentence-transformers/all-mpnet-base-v2", marks=pytest.mark.extended),
        pytest.param("intfloat/e5-small-v2", marks=pytest.mark.extended),
    ],
)
def test_real_embedders(name, tmp_path):
    ours = onnx_ops.Encoder(te_softmax.export_pretrained(name, tmp_path)).embed(REAL_TEXTS)
    theirs = st.SentenceTransformer(name, device="cpu").encode(REAL_TEXTS)
    assert (ours * theirs).sum(1).min() > 0.9999
    np.testing.assert_allclose(ours, theirs, atol=1e-4)


@pytest.mark.download
def test_a_real_reranker(tmp_path):
    name, pairs = (
        "cross-encoder/ms-marco-MiniLM-L6-v2",
        [(REAL_TEXTS[0], t) for t in REAL_TEXTS[:5]],
    )
    ours = onnx_ops.Encoder(te_softmax.export_pretrained(name, tmp_path)).logits(pairs)[:, 0]
    theirs = st.CrossEncoder(name, device="cpu").predict(pairs)
    assert ours.argsort().tolist() == theirs.argsort().tolist()


@pytest.mark.parametrize(("family", "pad"), [("Llama", None), ("Llama", -1), ("GPT2", None)])
def test_a_decoder_with_no_padding_token_reads_its_last(family, pad, device, tmp_path):
    """Every pair ends with the token that the tokenizer pads with."""
    settings = {"num_labels": 1, "num_key_value_heads": 2, "pad_token_id": pad}
    source = save_transformer(tmp_path / "source", f"{family}ForSequenceClassification", **settings)
    pairs = [("a query", text) for text in TEXTS]
    theirs = st.CrossEncoder(source, device="cpu", activation_fn=torch.nn.Identity())
    folder = te_softmax.export_pretrained(source, tmp_path / "out")
    encoder = onnx_ops.Encoder(folder, device=device)
    wanted = theirs.predict(pairs, batch_size=1)
    np.testing.assert_allclose(encoder.logits(pairs)[:, 0], wanted, atol=1e-4)
    assert te_softmax.verify_pretrained(folder, device=device)
    feeds = {"input_ids": np.array([[5, -1]]), "attention_mask": np.array([[1, 1]])}
    with pytest.raises(Exception, match="input_ids must be from 0 to 256"):
        onnx_ops.session(folder / "model.onnx", device=device).run(None, feeds)


def test_max_length_may_be_set_and_leaves_room_for_a_pair(folder, tmp_path):
    encoder = onnx_ops.Encoder(folder, device="cpu")
    wanted, encoder.max_length = encoder.embed(["abc"]), 5
    np.testing.assert_allclose(encoder.embed(["abcdef"]), wanted, atol=1e-6)
    model, tokenizer = tiny("BertForSequenceClassification"), encoder.tokenizer
    ranker = te_softmax.export_pretrained(model, tmp_path, tokenizer=tokenizer)
    marks = tokenizer.num_special_tokens_to_add(is_pair=True)
    assert marks > tokenizer.num_special_tokens_to_add(is_pair=False)
    with pytest.raises(ValueError, match=f"takes from {marks + 1} to"):
        onnx_ops.Encoder(ranker, max_length=marks)
    with pytest.raises(TypeError, match="texts is one pair"):
        onnx_ops.Encoder(ranker, device="cpu").logits(("a", "b"))


def test_a_result_that_is_not_finite_is_an_error(tmp_path):
    model, tokenizer = tiny("BertForSequenceClassification"), byte_tokenizer()
    model.bert.embeddings.position_embeddings.weight.data[69] = torch.inf
    folder = te_softmax.export_pretrained(model, tmp_path, tokenizer=tokenizer)
    with pytest.raises(FloatingPointError, match="text 1 is not finite"):
        onnx_ops.Encoder(folder, device="cpu", batch_tokens=1).logits(["a", "a" * 70])
