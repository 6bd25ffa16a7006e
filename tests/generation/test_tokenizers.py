"""A folder's tokenizer gives what transformers' does."""

import json
import shutil

import pytest
import tokenizers
import transformers

import onnx_ops
import te_softmax
from onnx_ops.artifact.manifest import Manifest
from onnx_ops.artifact.tokenizer import Codec, Pieces
from support.models import byte_tokenizer, greedy, tiny, tiny_gpt2

TEXTS = ["short", "A text of more than seventy bytes, with <|endoftext|> in the middle of it. " * 2]


def ids(tokenizer):
    return [encoding.ids for encoding in tokenizer.encode_batch(TEXTS)]


def test_no_state_of_the_last_call_is_kept_or_changed(tmp_path):
    tokenizer = byte_tokenizer()
    tokenizer.pad_token = tokenizer.eos_token
    wanted = tokenizer(TEXTS)["input_ids"]
    tokenizer(TEXTS, truncation=True, padding="max_length", max_length=9, split_special_tokens=True)
    before = tokenizer.backend_tokenizer.to_str()
    te_softmax.export_pretrained(tiny("BertModel"), tmp_path, tokenizer=tokenizer)
    assert ids(tokenizers.Tokenizer.from_file(str(tmp_path / "tokenizer.json"))) == wanted
    assert ids(onnx_ops.load_tokenizer(tmp_path)) == wanted
    assert tokenizer.backend_tokenizer.to_str() == before


def test_state_in_the_file_of_an_older_folder_is_dropped(exported, tmp_path):
    folder, stateful = shutil.copytree(exported, tmp_path / "old"), byte_tokenizer()
    stateful.backend_tokenizer.enable_truncation(9)
    stateful.backend_tokenizer.enable_padding(length=9)
    stateful.backend_tokenizer.save(str(folder / "tokenizer.json"))
    assert ids(onnx_ops.load_tokenizer(folder)) == byte_tokenizer()(TEXTS)["input_ids"]


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"split_special_tokens": True, "padding_side": "left"},
        {"model_max_length": 50, "truncation_side": "left"},
    ],
)
def test_settings_outside_the_file_survive(settings, tmp_path):
    for part in (tiny("BertModel"), byte_tokenizer()):
        part.save_pretrained(tmp_path)
    config = tmp_path / "tokenizer_config.json"
    settings = settings | {"pad_token": "<|endoftext|>"}
    config.write_text(json.dumps(json.loads(config.read_text()) | settings))
    folder = te_softmax.export_pretrained(tmp_path, tmp_path / "out")
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path)
    limit = settings.get("model_max_length", 70)
    wanted = theirs(TEXTS, padding=True, truncation=True, max_length=limit)["input_ids"]
    assert ids(onnx_ops.load_tokenizer(folder, pad=True, truncate=True)) == wanted
    assert ids(onnx_ops.load_tokenizer(folder)) == theirs(TEXTS)["input_ids"]


@pytest.mark.parametrize("bare", [False, True])
def test_generation_splits_special_tokens_if_the_tokenizer_does(bare, tmp_path):
    model, tokenizer, text = tiny_gpt2(), byte_tokenizer(), "a<|endoftext|>"
    tokenizer.split_special_tokens = True
    prompt = tokenizer.encode(text)
    given = tokenizer.backend_tokenizer if bare else tokenizer
    generator = onnx_ops.Generator(te_softmax.export_pretrained(model, tmp_path, tokenizer=given))
    (result,) = generator.generate([text], max_new_tokens=6)
    assert len(prompt) == len(text) and [result.token_ids] == greedy(model, [prompt], 6)


@pytest.mark.parametrize("cleans", [False, True])
def test_spaces_are_cleaned_up_as_in_transformers(cleans, tmp_path):
    words = ["a", ".", "'", "n", "n't", "'s", "s", "t", "?", "'ve"]
    backend = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({word: i for i, word in enumerate(words)}, "a")
    )
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, clean_up_tokenization_spaces=cleans
    )
    te_softmax.export_pretrained(tiny_gpt2(n_layer=1), tmp_path, tokenizer=tokenizer)
    codec, tokens = (
        Codec(tmp_path, Manifest.read(tmp_path)),
        [0, 4, 1, 3, 2, 7, 0, 5, 2, 6, 9, 8, 2],
    )
    wanted, pieces = tokenizer.decode(tokens), Pieces(codec, follows_text=False)
    assert (" ." in wanted) != cleans and codec.decode(tokens, follows_text=False) == wanted
    assert "".join(pieces.add(t, i == len(tokens) - 1) for i, t in enumerate(tokens)) == wanted


def test_folder_without_a_tokenizer(tmp_path):
    with pytest.raises(ValueError, match="has no tokenizer"):
        onnx_ops.load_tokenizer(te_softmax.export_pretrained(tiny_gpt2(n_layer=1), tmp_path))
