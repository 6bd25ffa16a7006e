"""Requests that share steps, pages and threads get the tokens that they would get alone."""

import gc
import multiprocessing
import random
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
import transformers

import onnx_ops
import te_softmax
from onnx_ops import Generator
from support.generation import (
    PROMPTS,
    held_pages,
    pages_of,
    random_prompt,
    record_steps,
    token_ids,
)
from support.models import greedy, tiny, tiny_gpt2

LONG = {"max_position_embeddings": 400}
MODELS = {
    "gpt2": partial(tiny_gpt2, n_positions=400),
    "window": partial(tiny, "MistralForCausalLM", sliding_window=20, **LONG),
    "two windows": partial(
        tiny,
        "Qwen2ForCausalLM",
        use_sliding_window=True,
        sliding_window=9,
        max_window_layers=1,
        **LONG,
    ),
}


@pytest.fixture(scope="module", params=MODELS)
def model_and_folder(request, tmp_path_factory):
    model = MODELS[request.param]()
    model.generation_config.eos_token_id = None
    return model, te_softmax.export_pretrained(model, tmp_path_factory.mktemp("model"))


def assert_every_way_gives(wanted, prompts, folder, device, **options):
    """`prompts` are three, of which the first has over 128 tokens."""
    count, open_one = len(wanted[0]), partial(Generator, folder, device=device, **options)
    generator = open_one(prompt_chunk=48)
    size = pages_of(generator).page_size
    alone = [generator.generate([prompt], max_new_tokens=count)[0] for prompt in prompts]
    assert token_ids(alone) == wanted and alone[0].reused_tokens == 0

    again = generator.generate(prompts, max_new_tokens=count)
    assert token_ids(again) == wanted
    assert again[0].reused_tokens == (len(prompts[0]) - 1) // size * size
    (longer,) = generator.generate([prompts[0] + wanted[0][:-5]], max_new_tokens=5)
    assert longer.token_ids == wanted[0][-5:] and longer.reused_tokens >= again[0].reused_tokens

    generator = open_one(reuse_prefixes=False, prompt_chunk=48)
    for _ in range(2):
        results = generator.generate(prompts, max_new_tokens=count)
        assert token_ids(results) == wanted and results[0].reused_tokens == 0
    streams, steps = (
        [generator.stream([p], max_new_tokens=count) for p in prompts],
        record_steps(generator),
    )
    heads = [[next(stream) for _ in range(4)] for stream in reversed(streams)][::-1]
    assert [[t.token_id for t in (*h, *s)] for h, s in zip(heads, streams, strict=True)] == wanted
    assert max(map(len, steps)) == 3
    assert held_pages(generator) == 0


def assert_eviction_changes_nothing(wanted, prompts, folder, device, tokens):
    generator = Generator(folder, device=device, cache_tokens=tokens, reuse_prefixes=False)
    steps = record_steps(generator)
    assert token_ids(generator.generate(prompts, max_new_tokens=len(wanted[0]))) == wanted
    needed = sum(len(prompt) + len(new) - 1 for prompt, new in zip(prompts, wanted, strict=True))
    assert sum(count for step in steps for _, count in step) > needed  # some were computed twice
    assert held_pages(generator) == 0


@pytest.mark.parametrize("fused", [True, False])
def test_alone_batched_joining_and_reused(model_and_folder, fused, device):
    model, folder = model_and_folder
    prompts = [random_prompt(n, n) for n in (150, 40, 3)]
    assert_every_way_gives(greedy(model, prompts, 24), prompts, folder, device, fused=fused)


def test_eviction(model_and_folder, device):
    model, folder = model_and_folder
    prompts = [random_prompt(14, n) for n in range(4)]
    tokens = 128 if device == "cuda" else 80
    assert_eviction_changes_nothing(greedy(model, prompts, 60), prompts, folder, device, tokens)


@pytest.mark.download
@pytest.mark.extended
@pytest.mark.parametrize("name", ["distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_real_checkpoints_in_every_way(name, device, tmp_path):
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype="float32").eval()
    model.generation_config.eos_token_id = None
    story = " ".join(f"On day {n} the ship sailed {3 * n} miles to the north." for n in range(12))
    texts = [
        story,
        "In a shocking finding, scientists discovered a herd of",
        "The meaning of life is",
    ]
    prompts = transformers.AutoTokenizer.from_pretrained(name)(texts)["input_ids"]
    folder = te_softmax.export_pretrained(model, tmp_path)
    wanted = greedy(model.to(device), prompts, 20)
    assert_every_way_gives(wanted, prompts, folder, device)
    size = 64 if device == "cuda" else 16
    prompts = [prompts[0][n : n + size - 5] for n in (0, 9)]
    assert_eviction_changes_nothing(greedy(model, prompts, 10), prompts, folder, device, 2 * size)


@pytest.mark.parametrize("round_", range(3))
def test_random_arrivals_against_one_at_a_time(model_and_folder, round_, device):
    draw, (_, folder) = random.Random(round_), model_and_folder
    alone = Generator(folder, device=device, reuse_prefixes=False)
    sizes = {"cache_tokens": [192, 320, None][round_], "max_batch": draw.choice([3, 5, None])}
    generator = Generator(folder, device=device, prompt_chunk=draw.choice([8, 33, 100]), **sizes)
    streams, arrivals, compared = [], 14, 0
    while streams or arrivals:
        if arrivals and (not streams or draw.random() < 0.15):
            arrivals -= 1
            prompt = [*random_prompt(150, draw.randrange(2))[: draw.randint(0, 150)], arrivals]
            options = {"max_new_tokens": draw.randint(1, 40), "seed": arrivals}
            options["temperature"] = draw.choice([0, 0, 1.5])
            options["repetition_penalty"] = draw.choice([1, 1.4])
            options["frequency_penalty"] = draw.choice([0, 0, 0.7])
            wanted = alone.generate([prompt], **options)[0].token_ids
            streams.append((generator.stream([prompt], **options), wanted))
        stream, wanted = pair = draw.choice(streams)
        assert next(stream).token_id == wanted.pop(0)
        compared += 1
        if not wanted or draw.random() < 0.02:
            stream.close()
            streams.remove(pair)
    assert compared > 100 and held_pages(generator) == 0


def test_a_step_runs_real_tokens_and_a_long_prompt_stalls_no_one(exported, device):
    generator = Generator(exported, device=device, prompt_chunk=32)
    steps, stream = record_steps(generator), generator.stream([[1, 2]], max_new_tokens=12)
    next(stream)
    generator.generate([random_prompt(150, 0), [3, 4, 5]], max_new_tokens=1)
    assert steps[:3] == [[(2, 2)], [(2, 1), (150, 28), (3, 3)], [(2, 1), (150, 31)]]
    assert all((2, 1) in step for step in steps[1:])
    assert held_pages(generator) > 0


def test_closing_or_dropping_a_stream_frees_its_pages(exported):
    generator = Generator(exported, device="cpu")
    streams = [generator.stream([random_prompt(100, n)]) for n in range(2)]
    assert [next(stream).index for stream in streams] == [0, 0]
    streams.pop(0).close()
    assert pages_of(generator).pools[0].held == 14
    streams.clear()
    assert held_pages(generator) == 0


def test_threads_share_steps(exported, device):
    generator, prompts = Generator(exported, device=device), [random_prompt(9, n) for n in range(8)]
    options = [{"temperature": n % 2, "seed": n, "max_new_tokens": 60 + n} for n in range(8)]
    wanted = [generator.generate([p], **o)[0] for p, o in zip(prompts, options, strict=True)]
    steps, together = record_steps(generator), threading.Barrier(8)

    def ask(prompt, given):
        stream = generator.stream([prompt], **given)
        first = next(stream)
        together.wait()
        return [token.token_id for token in (first, *stream)]

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(ask, prompts, options)) == token_ids(wanted)
    assert max(map(len, steps)) > 4 and held_pages(generator) == 0


def test_an_interrupt_costs_the_other_requests_nothing(exported, device):
    generator, options = Generator(exported, device=device), {"temperature": 1, "seed": 0}
    options |= {"frequency_penalty": 1.0, "max_new_tokens": 20}
    wanted = generator.generate(PROMPTS[:1], **options)[0].token_ids
    stream, runner = generator.stream(PROMPTS[:1], **options), generator._engine.runner
    first, finish = next(stream), runner.finish

    def interrupted():
        runner.finish = finish
        raise KeyboardInterrupt

    runner.finish = interrupted
    with pytest.raises(KeyboardInterrupt):
        generator.generate(PROMPTS[1:])
    assert [token.token_id for token in (first, *stream)] == wanted and held_pages(generator) == 0


def in_a_child(function):
    gc.collect()  # other tests' bare sessions, which a child must not free
    context = multiprocessing.get_context("fork")
    mine, theirs = context.Pipe()

    def run():
        try:
            theirs.send(function())
        except RuntimeError as error:
            theirs.send(str(error))

    child = context.Process(target=run, daemon=True)
    child.start()
    try:
        assert mine.poll(60), "the child hangs"
        return mine.recv()
    finally:
        child.kill()


def test_a_child_may_replace_the_generator_that_it_inherits(exported):
    held = [Generator(exported, device="cpu")]

    def replace():
        held[0] = Generator(exported, device="cpu")
        gc.collect()
        return held[0].generate(PROMPTS, max_new_tokens=4)

    wanted = held[0].generate(PROMPTS, max_new_tokens=4)
    assert in_a_child(replace) == wanted


def test_a_fork_works_between_steps_and_is_refused_within_one(exported):
    generator = Generator(exported, device="cpu")
    ask = partial(generator.generate, PROMPTS, max_new_tokens=4)
    wanted, runner = ask(), generator._engine.runner
    assert in_a_child(ask) == wanted
    start, is_in_step, has_forked = runner.start, threading.Event(), threading.Event()
    runner.start = lambda step: (is_in_step.set(), has_forked.wait(), start(step))
    with ThreadPoolExecutor(1) as pool:
        result = pool.submit(ask)
        is_in_step.wait()
        try:
            assert "when the process forked; open a new one" in in_a_child(ask)
            assert (
                in_a_child(
                    lambda: Generator(exported, device="cpu").generate(PROMPTS, max_new_tokens=4)
                )
                == wanted
            )
        finally:
            has_forked.set()
        assert result.result() == wanted


@pytest.mark.gpu
def test_a_few_graphs_serve_every_size_and_thread(exported):
    generator, model = Generator(exported, device="cuda", reuse_prefixes=False), tiny_gpt2()
    batches = [[random_prompt(7 * n + k, k) for k in range(1, 9 - n)] for n in range(8)]
    wanted = [greedy(model, prompts, 5) for prompts in batches]

    def ask():
        assert [token_ids(generator.generate(p, max_new_tokens=5)) for p in batches] == wanted

    ask(), ask(), ask()  # sizes grow, then each comes once, and then it is captured
    before = onnx_ops.kernel_launches()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(ask).result()
    assert onnx_ops.kernel_launches() == before and len(generator._engine.runner._frames) <= 8


def test_the_pool_grows_under_running_requests(device, tmp_path, monkeypatch):
    monkeypatch.setattr("onnx_ops.generation.loading._FIRST_TOKENS", 64)
    model = tiny_gpt2(n_positions=2200)
    prompts = [random_prompt(n, n) for n in (2040, 50, 120)]
    generator = Generator(te_softmax.export_pretrained(model, tmp_path), device=device)
    assert token_ids(generator.generate(prompts, max_new_tokens=20)) == greedy(model, prompts, 20)


@pytest.mark.gpu
def test_a_bad_logit_in_a_queued_step_ends_only_its_request(tmp_path):
    model = tiny_gpt2(eos_token_id=None)
    wanted = greedy(model, PROMPTS[:1], 30)[0]
    model.transformer.wpe.weight.data[60] = torch.inf
    generator = Generator(te_softmax.export_pretrained(model, tmp_path), device="cuda")
    good, bad = (generator.stream([p], max_new_tokens=30) for p in PROMPTS[:2])
    tokens = []
    with pytest.raises(FloatingPointError, match="a logit that is not finite"):
        for token, _ in zip(good, bad, strict=True):
            tokens.append(token.token_id)
    assert len(tokens) == 21 and [token.token_id for token in good] == wanted[22:]
    assert tokens == wanted[:21] and held_pages(generator) == 0
