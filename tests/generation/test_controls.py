"""Penalties, min-p, stop texts, log-probabilities, processors and a checkpoint's own settings."""

import json
import warnings

import numpy as np
import pytest
import torch
import transformers

import te_softmax
from onnx_ops import Generator, Result
from onnx_ops.generation.sampling import Sampling
from support.generation import PROMPTS, forcing, held_pages, token_ids
from support.models import byte_tokenizer, greedy, tiny_gpt2


def alone(model, count, **keywords):
    """In a batch, transformers would penalise the padding token too."""
    return [greedy(model, [prompt], count, **keywords)[0] for prompt in PROMPTS]


def test_a_checkpoints_repetition_penalty_is_applied_and_verified(device, tmp_path):
    model = tiny_gpt2()
    plain = alone(model, 40)
    model.generation_config.repetition_penalty = 1.3
    generator = Generator(te_softmax.export_pretrained(model, tmp_path), device=device)
    assert token_ids(generator.generate(PROMPTS, max_new_tokens=40)) == alone(model, 40) != plain
    assert token_ids(generator.generate(PROMPTS, max_new_tokens=40, repetition_penalty=1)) == plain
    assert te_softmax.verify_pretrained(tmp_path, model, device=device).ok

    manifest = json.loads((tmp_path / "te_softmax.json").read_text())
    del manifest["generation_config"]  # as in a folder of version 0.1.0
    (tmp_path / "te_softmax.json").write_text(json.dumps(manifest))
    report = te_softmax.verify_pretrained(tmp_path, model, device=device)
    assert {row.case for row in report.rows if not row.ok} == {"generation"}
    with pytest.raises(ValueError, match="export it again"):
        Generator(tmp_path, device=device).generate(PROMPTS, checkpoint_sampling=True)


def test_other_fields_of_a_checkpoint_are_named(tmp_path):
    model = tiny_gpt2(n_layer=1)
    config = model.generation_config
    config.max_length, config.num_beams, config.min_length, config.suppress_tokens = 50, 1, 0, []
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*generation_config")
        Generator(te_softmax.export_pretrained(model, tmp_path))
    config.no_repeat_ngram_size, config.forced_eos_token_id, config.a_new_rule = 3, 0, [1]
    names = "no_repeat_ngram_size=3, forced_eos_token_id=0, a_new_rule=.1., which"
    with pytest.warns(UserWarning, match=names):
        te_softmax.export_pretrained(model, tmp_path)
    with pytest.warns(UserWarning, match=names):
        Generator(tmp_path)


def test_sampling_with_a_checkpoints_settings(tmp_path):
    model = tiny_gpt2()
    model.generation_config.update(do_sample=True, temperature=3.0, top_p=0.9)
    ask = Generator(te_softmax.export_pretrained(model, tmp_path)).generate
    theirs = {"temperature": 3.0, "top_k": 50, "top_p": 0.9, "seed": 1}
    assert ask(PROMPTS, checkpoint_sampling=True, seed=1) == ask(PROMPTS, **theirs) != ask(PROMPTS)
    changed = ask(PROMPTS, checkpoint_sampling=True, seed=1, top_k=2)
    assert changed == ask(PROMPTS, **theirs | {"top_k": 2})
    assert ask(PROMPTS, checkpoint_sampling=True, temperature=0) == ask(PROMPTS)


def test_presence_and_frequency_count_only_the_answer(exported, device):
    def penalise(width):
        def processor(ids, logits):
            times = torch.bincount(ids[0, width:], minlength=logits.shape[1])
            return logits - 0.5 * (times > 0) + 0.3 * times

        return [processor]

    model = tiny_gpt2()
    wanted = [greedy(model, [p], 60, logits_processor=penalise(len(p)))[0] for p in PROMPTS]
    penalties = {"presence_penalty": 0.5, "frequency_penalty": -0.3}
    results = Generator(exported, device=device).generate(PROMPTS, max_new_tokens=60, **penalties)
    assert token_ids(results) == wanted != alone(model, 60)


@pytest.mark.parametrize(("top_k", "top_p", "min_p"), [(99, 1, 0.3), (9, 0.8, 0.1), (99, 0.9, 0.5)])
def test_min_p_is_transformers(top_k, top_p, min_p):
    scores = logits = torch.randn(1, 40)
    for warper in (
        transformers.TemperatureLogitsWarper(0.8),
        transformers.TopKLogitsWarper(top_k),
        transformers.TopPLogitsWarper(top_p),
        transformers.MinPLogitsWarper(min_p),
    ):
        scores = warper(None, scores)
    sampling, draws = Sampling(0.8, top_k, top_p, min_p), (np.arange(2000) + 0.5) / 2000
    picks = [sampling.pick(logits[0].numpy(), draw) for draw in draws]
    np.testing.assert_allclose(
        np.bincount(picks, minlength=40) / 2000, scores.softmax(1)[0], atol=1e-3
    )


@pytest.mark.parametrize("likeliest", [0, 3, 21, 1000])
def test_logprobs_are_the_models_own(likeliest, exported, device):
    options = {"temperature": 2.0, "seed": 0, "repetition_penalty": 2.0, "max_new_tokens": 6}
    generator, model = Generator(exported, device=device), tiny_gpt2()
    results = generator.generate(PROMPTS, logprobs=likeliest, **options)
    assert results == generator.generate(PROMPTS, **options)
    for prompt, result in zip(PROMPTS, results, strict=True):
        rows = model(torch.tensor([prompt + result.token_ids])).logits[0, len(prompt) - 1 : -1]
        for row, token, ours in zip(
            rows.log_softmax(1), result.token_ids, result.logprobs, strict=True
        ):
            tokens = {token, *row.topk(min(likeliest, 257)).indices.tolist()}
            assert ours == pytest.approx({n: row[n].item() for n in tokens}, abs=2e-4)
            assert list(ours.values()) == sorted(ours.values(), reverse=True)


@pytest.mark.parametrize(
    ("stop", "text", "tokens"),
    [
        (None, "aab aaéc!", 10),
        ("ab", "a", 3),
        (["c!", "aaé"], "aab ", 8),
        (["b a", "ab aa"], "aa", 5),
        ("a", "", 1),
        ("c!?", "aab aaéc!", 10),
        ("!", "aab aaéc", 10),
    ],
)
def test_stop_texts(stop, text, tokens, exported):
    generator, ids = Generator(exported, device="cpu"), byte_tokenizer().encode("aab aaéc!")
    options = {"max_new_tokens": 10, "stop": stop, "logits_processor": forcing(ids)}
    (result,), stream = (
        generator.generate(["ab"], **options),
        list(generator.stream(["ab"], **options)),
    )
    reason = "length" if text.endswith("!") else "stop"
    assert (result, result.finish_reason) == (Result(ids[:tokens], text), reason)
    assert "".join(token.text for token in stream) == text and held_pages(generator) == 0
    assert [token.finish_reason for token in stream] == [None] * (tokens - 1) + [reason]


def test_finish_reasons_and_a_length_for_each_prompt(exported):
    generator = Generator(exported, device="cpu")
    results = generator.generate(
        PROMPTS, max_new_tokens=[0, 2, 9], logits_processor=forcing([7, 8, 256])
    )
    assert token_ids(results) == [[], [7, 8], [7, 8, 256]]
    assert [result.finish_reason for result in results] == ["length", "length", "stop"]


def test_a_processor_gets_the_new_tokens_and_the_penalised_logits(exported, device):
    seen, generator = [], Generator(exported, device=device)

    def ban_even(new, logits):
        seen.append((new, logits[5]))
        generator.generate([[1]], max_new_tokens=1)  # it may use the generator itself
        logits[::2] = -np.inf
        return logits

    model, options = tiny_gpt2(), {"repetition_penalty": 2.0}
    (result,) = generator.generate([[5, 9]], max_new_tokens=5, logits_processor=ban_even, **options)
    even = list(range(0, 257, 2))
    assert [result.token_ids] == greedy(model, [[5, 9]], 5, suppress_tokens=even, **options)
    assert [new for new, _ in seen] == [result.token_ids[:n] for n in range(5)]
    raw = model(torch.tensor([[5, 9]])).logits[0, -1, 5].item()
    assert seen[0][1] == pytest.approx(min(raw * 2, raw / 2), abs=1e-4)


@pytest.mark.parametrize(
    ("processor", "message"),
    [
        (lambda new, logits: None, "returned None"),
        (lambda new, logits: logits[:5], r"returned the shape \(5,\)"),
        (lambda new, logits: logits - np.inf, "must allow a token"),
        (lambda new, logits: int("its own error"), "its own error"),
    ],
)
def test_a_bad_processor_ends_only_its_own_call(processor, message, exported):
    generator = Generator(exported, device="cpu")
    wanted, other = generator.generate(PROMPTS[:1])[0], generator.stream(PROMPTS[:1])
    first = next(other)
    with pytest.raises(ValueError, match=message):
        generator.generate(PROMPTS, logits_processor=processor)
    assert [token.token_id for token in (first, *other)] == wanted.token_ids
    assert held_pages(generator) == 0


def test_logits_that_are_not_finite_end_only_their_own_call(device, tmp_path):
    model = tiny_gpt2(tie_word_embeddings=False)
    model.transformer.wte.weight.data[0] = torch.nan
    generator = Generator(te_softmax.export_pretrained(model, tmp_path), device=device)
    wanted, other = greedy(model, PROMPTS[:1], 9), generator.stream(PROMPTS[:1], max_new_tokens=9)
    first = next(other)
    with pytest.raises(FloatingPointError, match="nan"):
        generator.generate([[0] * 20])
    assert [[token.token_id for token in (first, *other)]] == wanted


def test_a_stop_text_around_a_skipped_token(exported):
    generator, stop = Generator(exported, device="cpu"), "<|endoftext|>user"
    with pytest.raises(ValueError, match="pass skip_special_tokens=False"):
        generator.generate(["ab"], stop=stop)
    assert generator.generate(["ab"], stop=stop, skip_special_tokens=False, max_new_tokens=1)
