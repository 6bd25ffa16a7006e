"""With `invariant=True`, a request's logits have the same bits whatever runs beside it."""

import numpy as np
import pytest

import te_softmax
from onnx_ops import Generator
from support.families import family
from support.generation import random_prompt
from support.models import tiny, tiny_gpt2

WIDE = {"hidden_size": 256, "intermediate_size": 1024, "max_position_embeddings": 400}
MODELS = {
    "gpt2": lambda: tiny_gpt2(n_embd=256, n_positions=400, initializer_range=0.05),
    "llama": lambda: tiny("LlamaForCausalLM", initializer_range=0.05, **WIDE),
    "gemma3": lambda: family("gemma3_text", vocab_size=257, **WIDE),
    "phi3": lambda: family("phi3", vocab_size=257, **WIDE),
}


def logits_of_the_first(generator, prompts):
    seen = []

    def note(new, logits):
        seen.append(logits)
        return logits

    others = generator.stream(prompts[1:], max_new_tokens=20)
    next(others, None)
    generator.generate(prompts[:1], max_new_tokens=8, logits_processor=note)
    others.close()
    return np.stack(seen)


def assert_invariant(folder):
    prompts = [random_prompt(n, n) for n in (150, *range(1, 80))]
    generator = Generator(folder, device="cuda", invariant=True, reuse_prefixes=False)
    alone = logits_of_the_first(generator, prompts[:1])
    reusing = Generator(folder, device="cuda", invariant=True, prompt_chunk=50)
    for other, count in ((generator, 3), (generator, 80), (reusing, 20), (reusing, 1)):
        np.testing.assert_array_equal(logits_of_the_first(other, prompts[:count]), alone)
    usual = logits_of_the_first(Generator(folder, device="cuda"), prompts[:1])[0]
    np.testing.assert_allclose(alone[0], usual, atol=0.05 * np.abs(usual).max())


@pytest.mark.gpu
@pytest.mark.parametrize("name", MODELS)
def test_alone_in_a_batch_in_chunks_and_reused(name, dtype, tmp_path):
    assert_invariant(te_softmax.export_pretrained(MODELS[name](), tmp_path, dtype=dtype))


@pytest.mark.gpu
@pytest.mark.parametrize(("weights", "cache"), [("int8", None), ("int4", "int8")])
def test_quantised(weights, cache, tmp_path):
    model = tiny("LlamaForCausalLM", initializer_range=0.05, tie_word_embeddings=True, **WIDE)
    settings = {"dtype": "float16", "weights": weights, "cache_dtype": cache}
    assert_invariant(te_softmax.export_pretrained(model, tmp_path, **settings))


@pytest.mark.gpu
def test_a_product_that_is_not_ours_is_refused(tmp_path):
    folder = te_softmax.export_pretrained(tiny_gpt2(n_embd=36), tmp_path)
    with pytest.raises(ValueError, match=r"invariant=True does not work .* its MatMul"):
        Generator(folder, device="cuda", invariant=True)


def test_the_cpu_is_refused(exported):
    with pytest.raises(ValueError, match="invariant=True needs device='cuda'"):
        Generator(exported, device="cpu", invariant=True)
