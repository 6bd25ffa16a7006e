"""Memory runs out, or a step fails, while requests share a generator."""

from concurrent.futures import ThreadPoolExecutor

import pytest

import te_softmax
from onnx_ops import Generator
from onnx_ops.runtime import memory, sessions
from support.generation import held_pages, random_prompt, token_ids
from support.models import greedy, tiny_gpt2

pytestmark = pytest.mark.filterwarnings("ignore:a step failed")
SHORT = [random_prompt(3 + n, n) for n in range(4)]


@pytest.fixture(scope="module")
def model_and_folder(tmp_path_factory):
    model = tiny_gpt2(n_positions=2200, n_inner=2048, eos_token_id=None)
    return model, te_softmax.export_pretrained(model, tmp_path_factory.mktemp("model"))


def beside_short_requests(model, generator, fault):
    """They are under way when `fault` starts in another thread, and must finish as usual."""
    streams = [generator.stream([prompt], max_new_tokens=40) for prompt in SHORT]
    heads = [[next(stream) for _ in range(5)] for stream in streams]
    with ThreadPoolExecutor(1 + len(SHORT)) as pool:
        outcome, tails = pool.submit(fault), pool.map(list, streams)
    found = [[t.token_id for t in head + tail] for head, tail in zip(heads, tails, strict=True)]
    assert found == greedy(model, SHORT, 40) and held_pages(generator) == 0
    return outcome


def test_a_cache_that_cannot_grow(model_and_folder, device, monkeypatch):
    monkeypatch.setattr("onnx_ops.generation.loading._FIRST_TOKENS", 512)
    (model, folder), long = model_and_folder, [random_prompt(2000, 9)]
    generator = Generator(folder, device=device)
    kind, runner = (
        memory.CudaMemory if device == "cuda" else memory.Memory,
        generator._engine.runner,
    )
    block, most = kind.block, 1000 // runner._page_size * max(runner.page_bytes.values())
    generator.generate(SHORT * 2, max_new_tokens=2)

    def ask():
        return generator.generate(long, max_new_tokens=3)

    with monkeypatch.context() as patch:
        patch.setattr(kind, "block", lambda self, size: block(self, size if size < most else 2**60))
        with pytest.raises(MemoryError, match="no memory for a cache of 2000 tokens"):
            beside_short_requests(model, generator, ask).result()
    assert token_ids(ask()) == greedy(model, long, 3)


def test_a_step_that_onnx_runtime_fails(model_and_folder, device):
    model, folder = model_and_folder
    generator = Generator(folder, device=device, cuda_graph=False)
    runner, bad = generator._engine.runner, random_prompt(100, 9)
    start = runner.start

    def without_inputs(step):
        if any(request.prompt_length == len(bad) for request, _ in step):
            runner._session.run_with_iobinding(runner._session.io_binding())
        start(step)

    runner.start = without_inputs
    with pytest.raises(sessions.RUN_ERRORS):
        beside_short_requests(model, generator, lambda: generator.generate([bad])).result()
    assert token_ids(generator.generate(SHORT, max_new_tokens=9)) == greedy(model, SHORT, 9)


@pytest.mark.gpu
def test_a_step_that_is_too_large_for_the_gpus_memory(model_and_folder, monkeypatch):
    """Its 8192 tokens need 64 MiB between the two products of a layer."""
    (model, folder), long = model_and_folder, [random_prompt(2048, n) for n in range(4)]
    limit, open_session = {"gpu_mem_limit": str(60 * 2**20)}, sessions.cuda_provider.open_session

    def limited(model, options, settings):
        return open_session(model, options, settings | limit)

    monkeypatch.setattr(sessions.cuda_provider, "open_session", limited)
    generator = Generator(folder, device="cuda", prompt_chunk=8192)
    with pytest.warns(UserWarning, match="a step failed.*memory"):
        ours = beside_short_requests(
            model, generator, lambda: generator.generate(long, max_new_tokens=3)
        )
    assert token_ids(ours.result()) == greedy(model, long, 3)
