"""`stream` gives the tokens and the text that `generate` does."""

from concurrent.futures import ThreadPoolExecutor

import tokenizers

import te_softmax
from onnx_ops import Generator
from support.generation import PROMPTS, token_ids
from support.models import tiny_gpt2


def test_stream_joins_to_generate(exported, device):
    """Random bytes split and break characters in every way."""
    generator, prompts = Generator(exported, device=device), ["naïve", " ", "日本"]
    options = {"max_new_tokens": 150, "temperature": 3.0, "seed": 5}
    tokens = list(generator.stream(prompts, **options))
    for index, result in enumerate(generator.generate(prompts, **options)):
        assert [t.token_id for t in tokens if t.index == index] == result.token_ids
        assert "".join(t.text for t in tokens if t.index == index) == result.text


def test_interleaved_and_threaded_requests(exported, device):
    generator = Generator(exported, device=device)
    wanted = [generator.generate([p], max_new_tokens=8)[0].token_ids for p in PROMPTS]
    steps = zip(*(generator.stream([p], max_new_tokens=8) for p in PROMPTS), strict=True)
    assert [[t.token_id for t in row] for row in zip(*steps, strict=True)] == wanted
    with ThreadPoolExecutor(3) as pool:
        results = pool.map(lambda p: generator.generate([p], max_new_tokens=8)[0], PROMPTS * 3)
        assert token_ids(results) == wanted * 3


def test_a_tokenizer_that_drops_the_first_space(tmp_path):
    words = ["<s>", "<unk>", "▁a", *(f"{'▁' * (i % 3 > 0)}w{i}" for i in range(13))]
    tokenizer = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({word: i for i, word in enumerate(words)}, "<unk>")
    )
    tokenizer.add_special_tokens(["<s>"])
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    tokenizer.decoder = tokenizers.decoders.Metaspace()
    model = tiny_gpt2(vocab_size=16, bos_token_id=0, eos_token_id=None)
    generator = Generator(te_softmax.export_pretrained(model, tmp_path, tokenizer=tokenizer))
    request = {"prompts": ["w1 w2"] * 8, "temperature": 99.0, "seed": 0}
    results, tokens = generator.generate(**request), list(generator.stream(**request))
    assert any(0 in result.token_ids for result in results)
    for index, result in enumerate(results):
        assert "w1 w2" + result.text == tokenizer.decode([4, 5, *result.token_ids])
        assert "".join(token.text for token in tokens if token.index == index) == result.text
