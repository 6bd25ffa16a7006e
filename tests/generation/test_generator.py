import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tokenizers
import torch
import transformers

import onnx_ops
import te_softmax
from onnx_ops import Generator
from onnx_ops.generation.sampling import Sampler
from support.models import byte_tokenizer, greedy, tiny_gpt2

PROMPTS = [[5, 9, 200], list(range(10, 50)), [77]]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return te_softmax.export_pretrained(
        tiny_gpt2(), tmp_path_factory.mktemp("tiny"), tokenizer=byte_tokenizer()
    )


def ids(results):
    return [result.token_ids for result in results]


@pytest.mark.download
def test_distilgpt2_gives_transformers_tokens(tmp_path):
    name = "distilbert/distilgpt2"
    texts = [
        "The meaning of life is",
        "Hi",
        "In a shocking finding, scientists discovered a herd of unicorns",
    ]
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    wanted = greedy(
        transformers.AutoModelForCausalLM.from_pretrained(name), tokenizer(texts)["input_ids"], 40
    )
    te_softmax.export_pretrained(name, tmp_path)
    for fused in (True, False):
        before = onnx_ops.kernel_launches()
        results = Generator(tmp_path, device="cpu", fused=fused).generate(texts, max_new_tokens=40)
        assert ids(results) == wanted
        assert [r.text for r in results] == tokenizer.batch_decode(wanted, skip_special_tokens=True)
        assert (onnx_ops.kernel_launches() != before) == fused


@pytest.mark.parametrize("fused", [True, False])
def test_tokens_equal_transformers_whatever_the_padding(fused, folder, device):
    generator, wanted = (
        Generator(folder, device=device, fused=fused),
        greedy(tiny_gpt2(), PROMPTS, 30),
    )
    assert len(set(wanted[0])) > 10
    for _ in range(2):  # the second time over a used cache
        assert ids(generator.generate(PROMPTS, max_new_tokens=30)) == wanted
    assert ids(generator.generate(PROMPTS[:1], max_new_tokens=30)) == wanted[:1]


@pytest.mark.gpu
def test_gpt2_small_on_cuda_with_and_without_the_graph(tmp_path):
    model = tiny_gpt2(
        n_layer=12,
        n_head=12,
        n_embd=768,
        n_positions=1024,
        vocab_size=50257,
        initializer_range=0.05,
    )
    te_softmax.export_pretrained(model, tmp_path)
    prompts = [*PROMPTS, list(range(1000, 1300))]
    wanted = greedy(model.cuda(), prompts, 40)
    assert len(set(wanted[0])) > 10
    for fused, cuda_graph in [(True, True), (True, False), (False, False), (False, True)]:
        generator = Generator(tmp_path, device="cuda", fused=fused, cuda_graph=cuda_graph)
        assert generator.provider == "CUDAExecutionProvider"
        before = onnx_ops.kernel_launches()
        assert ids(generator.generate(prompts, max_new_tokens=40)) == wanted
        launches = {name: n - before[name] for name, n in onnx_ops.kernel_launches().items()}
        assert launches["cuda_attention_general"] == 0
        runs = sum(n for name, n in launches.items() if name.startswith("cuda_attention")) / 12
        assert runs == 0 if not fused else 1 < runs < 6 if cuda_graph else runs == 40


@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize("half", [torch.float16, torch.bfloat16])
def test_half_precision_logits(half, fused, device, tmp_path):
    model = tiny_gpt2(initializer_range=0.1)
    te_softmax.export_pretrained(model, tmp_path, dtype=half)
    if (half, device) == (torch.bfloat16, "cpu"):
        with pytest.raises(ValueError, match="no CPU MatMul"):
            Generator(tmp_path, device=device, fused=fused)
        return
    batch = Generator(tmp_path, device=device, fused=fused).new_batch(2, 64)
    batch.start([PROMPTS[1], PROMPTS[0]])
    actual = [batch.step([token, token])[1].copy() for token in (3, 4, 5)]
    tokens = torch.tensor([[*PROMPTS[0], 3, 4, 5]])
    with torch.no_grad():
        truth, plain = model(tokens).logits[0, -3:], model.to(half)(tokens).logits[0, -3:]
    assert (torch.tensor(np.array(actual)) - truth).abs().max() <= 2 * (plain - truth).abs().max()


@pytest.mark.parametrize(
    "changes",
    [
        {"scale_attn_by_inverse_layer_idx": True, "reorder_and_upcast_attn": True},
        {
            "scale_attn_weights": False,
            "activation_function": "relu",
            "tie_word_embeddings": False,
            "n_inner": 40,
        },
    ],
)
def test_configurations(changes, tmp_path):
    model = tiny_gpt2(**changes)
    results = Generator(te_softmax.export_pretrained(model, tmp_path), device="cpu").generate(
        PROMPTS, max_new_tokens=10
    )
    assert ids(results) == greedy(model, PROMPTS, 10)
    assert results[0].text is None


def test_export_leaves_the_model_alone(tmp_path):
    model = tiny_gpt2().train()
    before = str(model), model.config.to_dict(), model.config._attn_implementation
    te_softmax.export_pretrained(model, tmp_path, dtype="fp16")
    assert (str(model), model.config.to_dict(), model.config._attn_implementation) == before
    assert model.training and model.dtype == torch.float32


def test_each_sequence_ends_by_itself(device, tmp_path):
    model = tiny_gpt2()
    model.generation_config.eos_token_id = greedy(model, PROMPTS, 4)[0][-1]
    wanted = greedy(model, PROMPTS, 20)
    assert len(wanted[0]) <= 4 < max(map(len, wanted))
    generator = Generator(te_softmax.export_pretrained(model, tmp_path), device=device)
    assert ids(generator.generate(PROMPTS, max_new_tokens=20)) == wanted


def test_stream_joins_to_generate(folder, device):
    """Random bytes split and break characters in every way."""
    generator, prompts = Generator(folder, device=device), ["naïve", " ", "日本"]
    options = {"max_new_tokens": 150, "temperature": 3.0, "seed": 5}
    tokens = list(generator.stream(prompts, **options))
    for index, result in enumerate(generator.generate(prompts, **options)):
        assert [t.token_id for t in tokens if t.index == index] == result.token_ids
        assert "".join(t.text for t in tokens if t.index == index) == result.text


def test_interleaved_and_threaded_requests(folder, device):
    generator = Generator(folder, device=device)
    wanted = [generator.generate([p], max_new_tokens=8)[0].token_ids for p in PROMPTS]
    steps = zip(*(generator.stream([p], max_new_tokens=8) for p in PROMPTS), strict=True)
    assert [[t.token_id for t in row] for row in zip(*steps, strict=True)] == wanted
    with ThreadPoolExecutor(3) as pool:
        results = pool.map(lambda p: generator.generate([p], max_new_tokens=8)[0], PROMPTS * 3)
        assert ids(results) == wanted * 3


@pytest.mark.gpu
def test_both_devices_draw_the_same_tokens(folder):
    options = {"max_new_tokens": 12, "temperature": 2.0, "top_k": 50, "top_p": 0.9, "seed": 3}
    on_cpu, on_gpu = (Generator(folder, device=name) for name in ("cpu", "cuda"))
    before = onnx_ops.kernel_launches()["cuda_next_token"]
    assert on_gpu.generate(PROMPTS, **options) == on_cpu.generate(PROMPTS, **options)
    assert onnx_ops.kernel_launches()["cuda_next_token"] > before


def test_seed(folder, device):
    generator = Generator(folder, device=device)
    runs = [ids(generator.generate([[1], [1]], temperature=2.0, seed=seed)) for seed in (1, 1, 2)]
    assert runs[0] == runs[1] != runs[2] and runs[0][0] != runs[0][1]


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p", "weights"),
    [
        (1.0, None, None, [1, 4, 2, 3]),
        (0.5, None, None, [1, 16, 4, 9]),
        (1.0, 2, None, [0, 4, 0, 3]),
        (1.0, None, 0.75, [0, 4, 2, 3]),
        (1.0, 3, 0.75, [0, 4, 0, 3]),
        (1.0, 99, 0.01, [0, 1, 0, 0]),
        (1e-320, None, None, [0, 1, 0, 0]),
    ],
)
def test_sampling_distribution(temperature, top_k, top_p, weights):
    sample, logits = Sampler(1, temperature, top_k, top_p, 0), np.log(np.float32([1, 4, 2, 3]))
    shares = np.bincount([sample(0, logits) for _ in range(4000)], minlength=4) / 4000
    np.testing.assert_allclose(shares, np.array(weights) / sum(weights), atol=0.03)
    assert list(shares > 0) == [weight > 0 for weight in weights]


@pytest.mark.gpu
def test_requests_of_changing_shapes_share_their_graphs(folder):
    generator = Generator(folder, device="cuda")
    requests = [[[5] * 150] * 3, [[5, 9, 1]], [[7], [8, 9]]] * 3
    for prompts in requests:
        assert ids(generator.generate(prompts, max_new_tokens=5)) == greedy(tiny_gpt2(), prompts, 5)
    (workspace,) = generator._idle
    assert sorted(workspace.graph_ids.values()) == [1, 2, 3]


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


def test_tokenizers_1_is_refused(folder, monkeypatch):
    monkeypatch.setattr(tokenizers, "__version__", "1.0.0")
    with pytest.raises(RuntimeError, match="pip install 'tokenizers<1'"):
        Generator(folder)


def test_a_head_with_a_bias(tmp_path):
    model = tiny_gpt2()
    model.lm_head = torch.nn.Linear(64, 257)
    model.lm_head.bias.data.normal_()
    results = Generator(te_softmax.export_pretrained(model, tmp_path)).generate([[1, 2, 3]])
    assert ids(results) == greedy(model, [[1, 2, 3]], 32)


@pytest.mark.parametrize("prompts", [[[]], [[-1]], [[257]], [[1], [2]]])
def test_a_batch_checks_its_tokens(prompts, folder):
    with pytest.raises(ValueError, match="expected"):
        Generator(folder, device="cpu").new_batch(1, 8).start(prompts)


def test_nan_logits_are_an_error():
    with pytest.raises(FloatingPointError, match="nan"):
        Sampler(1, 0.0, None, None, None)(0, np.float32([1, np.nan, 2]))


def test_limits_can_be_reached(folder):
    generator = Generator(folder, device="cpu")
    assert ids(generator.generate([[1] * 190], max_new_tokens=3)) == greedy(
        tiny_gpt2(), [[1] * 190], 3
    )
    assert generator.generate([]) == [] and ids(generator.generate(["a"], max_new_tokens=0)) == [[]]
    small = Generator(folder, device="cpu", capacity=4)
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
    ],
)
def test_bad_requests_fail_before_streaming(prompts, options, message, folder):
    with pytest.raises((TypeError, ValueError), match=message):
        Generator(folder, device="cpu").stream(prompts, **options)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"format_version": "1"}, "damaged.*not an integer"),
        ({"format_version": 2}, "version 2.*upgrade"),
        ({"layers": "2"}, "damaged.*layers is '2'"),
        ({"dtype": "int8"}, "damaged"),
    ],
)
def test_bad_manifest(changes, message, folder, tmp_path):
    manifest = shutil.copytree(folder, tmp_path / "copy") / "te_softmax.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | changes))
    with pytest.raises(ValueError, match=message):
        Generator(manifest.parent)


def test_other_refusals(folder, tmp_path):
    with pytest.raises(FileNotFoundError, match="not an exported folder"):
        Generator(tmp_path)
    with pytest.raises(ValueError, match="needs device='cuda'"):
        Generator(folder, device="cpu", cuda_graph=True)
    with pytest.raises(ValueError, match="no language-model head"):
        te_softmax.export_pretrained(tiny_gpt2().transformer, tmp_path)
    with pytest.raises(ValueError, match="dtype is 'int8'"):
        te_softmax.export_pretrained(tiny_gpt2(), tmp_path, dtype="int8")
