"""A generator serves requests up to its limits, and says why it refuses a request or a folder."""

import itertools
import json
import shutil

import numpy as np
import pytest
import tokenizers

import te_softmax
from onnx_ops import Generator
from onnx_ops.runtime import memory
from support.generation import token_ids
from support.models import greedy, tiny_gpt2


def test_tokenizers_1_is_refused(exported, monkeypatch):
    monkeypatch.setattr(tokenizers, "__version__", "1.0.0")
    with pytest.raises(RuntimeError, match="pip install 'tokenizers<1'"):
        Generator(exported)


@pytest.mark.parametrize("prompts", [[[]], [[-1]], [[257]], [[1], [2]]])
def test_a_batch_checks_its_tokens(prompts, exported):
    with pytest.raises(ValueError, match="expected"):
        Generator(exported, device="cpu").new_batch(1, 8).start(prompts)


def test_limits_can_be_reached(exported):
    generator = Generator(exported, device="cpu")
    assert token_ids(generator.generate([[1] * 190], max_new_tokens=3)) == greedy(
        tiny_gpt2(), [[1] * 190], 3
    )
    assert generator.generate([]) == [] and token_ids(
        generator.generate(["a"], max_new_tokens=0)
    ) == [[]]
    small = Generator(exported, device="cpu", capacity=4)
    assert len(small.generate([np.array([1, 2])], max_new_tokens=3)[0].token_ids) == 3
    with pytest.raises(ValueError, match="capacity of 4; ask for at most 3"):
        small.generate([[1, 2]], max_new_tokens=4)


@pytest.mark.parametrize(
    ("prompts", "options", "message"),
    [
        ("text", {}, "pass a list"),
        ({"role": "user", "content": "Hi"}, {}, "is a dict; pass a list"),
        ([1, 2], {}, "prompt 0 is 1"),
        (["a", ""], {}, "prompt 1 is empty"),
        ([[]], {}, "prompt 0 is empty"),
        (["caf\udce9"], {}, "not valid Unicode"),
        ([[257]], {}, "ids from 0 to 256"),
        ([[-1]], {}, "ids from 0"),
        ([[1.5]], {}, "ids from 0"),
        ([[1] * 190], {"max_new_tokens": 4}, "context of 192; ask for at most 3"),
        ([[1] * 193], {}, "shorten the prompt"),
        (["a"], {"max_new_tokens": -1}, "max_new_tokens is -1"),
        (["a"], {"temperature": -1}, "temperature is -1"),
        (["a"], {"temperature": None}, "temperature is None"),
        (["a"], {"top_k": 0}, "top_k is 0"),
        (["a"], {"top_p": 1.5}, "top_p is 1.5"),
        (["a"], {"seed": -1}, "seed is -1"),
        (["a"], {"max_new_tokens": [1, 2]}, "2 numbers, for 1 prompts"),
        (["a"], {"min_p": 2}, "min_p is 2"),
        (["a"], {"repetition_penalty": 0}, "repetition_penalty is 0"),
        (["a"], {"presence_penalty": float("nan")}, "presence_penalty is nan"),
        (["a"], {"frequency_penalty": "1"}, "frequency_penalty is '1'"),
        (["a"], {"stop": ""}, "stop has ''"),
        (["a"], {"stop": ["a", 5]}, "stop has 5"),
        (["a"], {"logprobs": -1}, "logprobs is -1"),
        (["a"], {"logits_processor": 3}, "expected a function"),
        (["a"], {"tools": [{}]}, "are for conversations"),
        (["a" * 10**7], {}, "over 1,000,000 characters"),
        ([itertools.count()], {}, "far exceed the model's context"),
        ([np.zeros(10**7, np.int64)], {}, "far exceed the model's context"),
    ],
)
def test_bad_requests_fail_before_streaming(prompts, options, message, exported):
    with pytest.raises((TypeError, ValueError), match=message):
        Generator(exported, device="cpu").stream(prompts, **options)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"format_version": "1"}, "damaged.*not an integer"),
        ({"format_version": 3}, "version 3.*upgrade"),
        ({"layers": "2"}, "damaged.*layers is '2'"),
        ({"dtype": "int8"}, "damaged"),
        ({"generation_config": []}, "damaged.*generation_config"),
    ],
)
def test_bad_manifest(changes, message, exported, tmp_path):
    manifest = shutil.copytree(exported, tmp_path / "copy") / "te_softmax.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | changes))
    with pytest.raises(ValueError, match=message):
        Generator(manifest.parent)


def test_sizes_are_cut_to_what_the_model_can_use(exported, device):
    sizes = dict.fromkeys(("capacity", "cache_tokens", "max_batch", "prompt_chunk"), 10**9)
    generator = Generator(exported, device=device, **sizes)
    assert token_ids(generator.generate([[1, 2]])) == greedy(tiny_gpt2(), [[1, 2]], 32)
    batch = generator.new_batch(1, 10**9)
    wanted = batch.start([[1] * 192]).copy()
    assert batch.capacity == 192
    batch.reset(np.arange(200)[None] >= 8)  # padding takes slots, but no positions
    batch.extend(np.ones((1, 200), np.int64))
    np.testing.assert_allclose(batch.logits(), wanted, atol=1e-4)


def test_a_request_that_cannot_run_alone_is_refused(exported):
    generator = Generator(exported, device="cpu", cache_tokens=32)
    assert len(generator.generate([[1] * 30], max_new_tokens=3)[0].token_ids) == 3
    with pytest.raises(ValueError, match="cache's size of 32; ask for at most 3"):
        generator.generate([[1] * 30], max_new_tokens=4)


def test_other_refusals(exported, tmp_path):
    with pytest.raises(FileNotFoundError, match="not an exported folder"):
        Generator(tmp_path)
    with pytest.raises(ValueError, match="needs device='cuda'"):
        Generator(exported, device="cpu", cuda_graph=True)
    with pytest.raises(ValueError, match="no language-model head"):
        te_softmax.export_pretrained(tiny_gpt2().transformer, tmp_path, task="text-generation")
    with pytest.raises(ValueError, match="dtype is 'int8'"):
        te_softmax.export_pretrained(tiny_gpt2(), tmp_path, dtype="int8")


def test_step_limits_may_be_set_between_calls(exported):
    generator = Generator(exported, device="cpu")
    prompts, steps = [[1, 2, 3], [4, 5, 6]], []
    for generator.max_batch in (None, 1):
        rows = [chunk.index for chunk in generator.stream(prompts, max_new_tokens=3)]
        steps.append(rows)
    assert steps == [[0, 1] * 3, [0] * 3 + [1] * 3]


@pytest.mark.parametrize(("limit", "spare"), [("4096\n", 2048), ("max\n", None)])
def test_the_cache_keeps_within_a_containers_memory(limit, spare, tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "_CONTAINER_LIMITS", [tmp_path / "memory.max"])
    of_the_host = memory.Memory().spare_bytes()
    (tmp_path / "memory.max").write_text(limit)
    assert memory.Memory().spare_bytes() == (spare or of_the_host)
