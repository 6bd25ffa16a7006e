"""Decoding token by token gives the tokenizer's text, and keeps every whole character."""

import random
from types import SimpleNamespace

import pytest
import tokenizers
from tokenizers import decoders, models

import te_softmax
from onnx_ops import Generator
from onnx_ops.artifact.pieces import Pieces, Vocabulary
from support.generation import forcing
from support.models import byte_tokenizer, tiny_gpt2

WORDS = ["<unk>", "▁a", "▁", "b", "▁é", "\ufffd"]


def with_byte_fallback():
    """Token n is the byte n, as in Llama 2 and Mistral."""
    words = [f"<0x{byte:02X}>" for byte in range(256)] + WORDS
    model = models.BPE(
        {w: n for n, w in enumerate(words)}, [], unk_token="<unk>", byte_fallback=True
    )
    tokenizer = tokenizers.Tokenizer(model)
    steps = (
        decoders.Replace("▁", " "),
        decoders.ByteFallback(),
        decoders.Fuse(),
        decoders.Strip(" ", 1),
    )
    tokenizer.decoder = decoders.Sequence(list(steps))
    tokenizer.add_special_tokens(["[TOOL_CALLS]"])
    return tokenizer


def of_words(words, decoder):
    tokenizer = tokenizers.Tokenizer(
        models.WordLevel({w: n for n, w in enumerate(words)}, words[0])
    )
    tokenizer.decoder = decoder
    return tokenizer


def pieces_of(tokenizer, ids, skips=True):
    codec = SimpleNamespace(vocabulary=Vocabulary(tokenizer, (), cleans_up=False))
    pieces = Pieces(codec, follows_text=False, skip_special_tokens=skips)
    return [pieces.add(token, n == len(ids) - 1) for n, token in enumerate(ids)]


@pytest.mark.parametrize("skips", [True, False])
def test_random_tokens_give_the_tokenizers_text(seed, skips):
    draw, fallback = random.Random(seed), with_byte_fallback()
    whole = [[n] for n in range(256, 264)] + [list(c.encode()) for c in "\né😀\ufffd"]
    for tokenizer, parts in (
        (byte_tokenizer().backend_tokenizer, [[n] for n in range(258)]),
        (fallback, whole),
        (of_words(["a", "##b", "c", "."], decoders.WordPiece()), [[0], [1], [2], [3]]),
        (of_words(["a</w>", "b", "c</w>"], decoders.BPEDecoder()), [[0], [1], [2]]),
        (of_words(["a", "b"], None), [[0], [1]]),
    ):
        ids = [token for part in draw.choices(parts, k=60) for token in part]
        assert "".join(pieces_of(tokenizer, ids, skips)) == tokenizer.decode(ids, skips)


def test_a_broken_character_costs_no_whole_one():
    ids = [*"é".encode(), 0xFF, *"😀".encode(), 0xF0, 0x9F, 257]
    assert "".join(pieces_of(with_byte_fallback(), ids)) == "é\ufffd😀\ufffd\ufffd a"


@pytest.mark.parametrize("run", [[0xFF], [0xF0], [261], list("\ufffd".encode())])
def test_a_run_of_broken_characters_streams(run):
    pieces = pieces_of(with_byte_fallback(), run * 20000)
    assert "".join(pieces) == "\ufffd" * 20000 and max(map(len, pieces)) <= 2


def test_generate_and_stream_agree_on_cut_bytes_and_special_tokens(tmp_path):
    model = tiny_gpt2(vocab_size=263, n_layer=1, eos_token_id=None)
    generator = Generator(
        te_softmax.export_pretrained(model, tmp_path, tokenizer=with_byte_fallback())
    )
    for ids, options, text in (
        (list("\n😀🎉".encode())[:7], {}, "\n😀\ufffd\ufffd"),
        ([257, 262, 259], {}, " ab"),
        ([257, 262, 259], {"skip_special_tokens": False}, " a[TOOL_CALLS]b"),
        ([257, 262, 259], {"stop": "[TOOL_CALLS]"}, " a"),
    ):
        options |= {"max_new_tokens": len(ids), "logits_processor": forcing(ids)}
        assert generator.generate([[1]], **options)[0].text == text
        assert "".join(token.text for token in generator.stream([[1]], **options)) == text
