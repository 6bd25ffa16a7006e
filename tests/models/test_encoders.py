"""Exported encoders against transformers, on padded batches."""

import json
from collections import Counter

import onnx
import pytest
import tokenizers
import torch
import transformers

import onnx_ops
import te_softmax
from support.models import tiny
from support.paths import open_session

MASK = torch.tensor([[1] * 6, [1, 1, 1, 0, 0, 0], [0, 0, 0, 0, 1, 1], [0, 1, 0, 1, 1, 0]])
HEADS = {
    "Model": ["last_hidden_state", "pooler_output"],
    "ForSequenceClassification": ["logits"],
    "ForTokenClassification": ["logits"],
    "ForQuestionAnswering": ["start_logits", "end_logits"],
    "ForMaskedLM": ["logits"],
}


def run(session, inputs):
    results = session.run(
        None, {arg.name: inputs[arg.name].numpy() for arg in session.get_inputs()}
    )
    return {
        arg.name: torch.from_numpy(t) for arg, t in zip(session.get_outputs(), results, strict=True)
    }


def check(folder, model, inputs, device, atol):
    real = inputs["attention_mask"].bool()
    for library in (True, False):
        session = open_session(folder / "model.onnx", device, library=library)
        before, outputs = onnx_ops.kernel_launches(), run(session, inputs)
        assert (onnx_ops.kernel_launches() != before) == library
        with torch.no_grad():
            wanted = model(**{arg.name: inputs[arg.name] for arg in session.get_inputs()})
        for name, actual in outputs.items():
            rows = real if actual.shape[:2] == real.shape else slice(None)
            torch.testing.assert_close(actual[rows], wanted[name][rows], atol=atol, rtol=0)
        if "last_hidden_state" in outputs:
            assert not outputs["last_hidden_state"][~real].any()
    return list(outputs)


def batch(mask=MASK):
    tokens = torch.randint(2, 257, mask.shape)
    return {"input_ids": tokens, "attention_mask": mask, "token_type_ids": tokens % 2}


@pytest.mark.parametrize("head", HEADS)
@pytest.mark.parametrize("family", ["Bert", "Roberta", "DistilBert"])
def test_every_head_from_its_checkpoint(family, head, device, tmp_path):
    model = tiny(family + head)
    model.save_pretrained(tmp_path / "checkpoint")
    folder = te_softmax.export_pretrained(tmp_path / "checkpoint", tmp_path / "out")
    wanted = HEADS[head][:1] if family + head == "DistilBertModel" else HEADS[head]
    assert check(folder, model, batch(), device, 1e-4) == wanted
    check(folder, model, batch(torch.ones(1, 1, dtype=torch.int64)), device, 1e-4)


@pytest.mark.parametrize("library", [True, False])
@pytest.mark.parametrize("name", ["DistilBertModel", "BertModel"])
def test_sequences_with_no_real_token(name, library, device, tmp_path):
    folder = te_softmax.export_pretrained(tiny(name), tmp_path)
    session = open_session(folder / "model.onnx", device, library=library)
    inputs = batch()
    wanted = run(session, inputs)["last_hidden_state"]
    for emptied in (1, slice(None)):
        inputs["attention_mask"] = MASK.clone()
        inputs["attention_mask"][emptied] = wanted[emptied] = 0
        torch.testing.assert_close(
            run(session, inputs)["last_hidden_state"], wanted, atol=1e-4, rtol=0
        )


def test_layers_see_only_packed_tokens(tmp_path):
    graph = onnx.load(
        te_softmax.export_pretrained(tiny("BertModel"), tmp_path) / "model.onnx"
    ).graph
    shapes = {value.name: value.type.tensor_type.shape.dim for value in graph.value_info}
    assert Counter(node.op_type for node in graph.node)["PackedAttention"] == 2
    assert {shapes[n.input[0]][0].dim_value for n in graph.node if n.op_type == "MatMul"} == {1}


@pytest.mark.parametrize("half", [torch.float16, torch.bfloat16])
def test_half_precision(half, device, tmp_path):
    model = tiny(
        "BertForTokenClassification", initializer_range=0.1, hidden_size=128, num_attention_heads=2
    )
    folder = te_softmax.export_pretrained(model, tmp_path, dtype=half)
    if (half, device) == (torch.bfloat16, "cpu"):
        with pytest.raises(ValueError, match="only on CUDA"):
            te_softmax.verify_pretrained(folder, model, device=device)
        return
    report = te_softmax.verify_pretrained(folder, model, device=device)
    assert report, str(report)


def test_another_task_and_the_manifest(tmp_path):
    model = tiny("RobertaForTokenClassification", id2label={0: "O", 1: "B"})
    model.save_pretrained(tmp_path / "checkpoint")
    manifest = json.loads(
        (te_softmax.export_pretrained(model, tmp_path / "a") / "te_softmax.json").read_text()
    )
    assert (manifest["task"], manifest["labels"], manifest["max_positions"]) == (
        "token-classification",
        ["O", "B"],
        68,
    )
    for source in (model, tmp_path / "checkpoint"):
        folder = te_softmax.export_pretrained(source, tmp_path / "b", task="features")
        assert check(folder, model.roberta, batch(), "cpu", 1e-4) == ["last_hidden_state"]
        with pytest.raises(ValueError, match=r"would be random|has no head for masked-lm"):
            te_softmax.export_pretrained(source, tmp_path / "c", task="masked-lm")
    with pytest.raises(ValueError, match="an encoder for features"):
        onnx_ops.Generator(folder)


@pytest.mark.download
def test_minilm(tmp_path):
    name = "sentence-transformers/all-MiniLM-L6-v2"
    folder, model = (
        te_softmax.export_pretrained(name, tmp_path),
        transformers.AutoModel.from_pretrained(name),
    )
    texts = ["Hi", "A much longer sentence, so that the others need padding.", "Three more words"]
    for side in ("left", "right"):
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side=side)
        check(folder, model, tokenizer(texts, padding=True, return_tensors="pt"), "cpu", 1e-3)
    # Its own tokenizer.json cuts and pads to 128 tokens.
    ours, text = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json")), "word " * 241
    assert [ours.encode(t).ids for t in (text, "Hi")] == tokenizer([text, "Hi"])["input_ids"]
    assert len(onnx_ops.load_tokenizer(folder, truncate=True).encode(text * 3)) == 512
