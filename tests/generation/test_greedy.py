"""Greedy generation gives transformers' tokens and logits."""

import numpy as np
import pytest
import torch
import transformers

import onnx_ops
import te_softmax
from onnx_ops import Generator
from support.generation import PROMPTS, token_ids
from support.models import greedy, tiny_gpt2


@pytest.mark.download
def test_distilgpt2_gives_transformers_tokens(device, tmp_path):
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
        results = Generator(tmp_path, device=device, fused=fused).generate(texts, max_new_tokens=40)
        assert token_ids(results) == wanted
        assert [r.text for r in results] == tokenizer.batch_decode(wanted, skip_special_tokens=True)
        assert (onnx_ops.kernel_launches() != before) == fused


@pytest.mark.parametrize("fused", [True, False])
def test_tokens_equal_transformers_whatever_the_padding(fused, exported, device):
    generator, wanted = (
        Generator(exported, device=device, fused=fused),
        greedy(tiny_gpt2(), PROMPTS, 30),
    )
    assert len(set(wanted[0])) > 10
    for _ in range(2):  # the second time over a used cache
        assert token_ids(generator.generate(PROMPTS, max_new_tokens=30)) == wanted
    assert token_ids(generator.generate(PROMPTS[:1], max_new_tokens=30)) == wanted[:1]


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
        assert token_ids(generator.generate(prompts, max_new_tokens=40)) == wanted
        launches = {name: n - before[name] for name, n in onnx_ops.kernel_launches().items()}
        assert launches["cuda_attention_general"] == 0
        runs = launches["cuda_attention_decode"] / 12
        assert runs == 0 if not fused else 1 < runs < 6 if cuda_graph else runs == 40
        batch = generator.new_batch(len(prompts), 310)
        logits = batch.start(prompts)
        for tokens in list(zip(*wanted, strict=False))[:5]:
            assert logits.argmax(-1).tolist() == list(tokens)
            logits = batch.step(tokens)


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


def test_each_sequence_ends_by_itself(device, tmp_path):
    model = tiny_gpt2()
    model.generation_config.eos_token_id = greedy(model, PROMPTS, 4)[0][-1]
    wanted = greedy(model, PROMPTS, 20)
    assert len(wanted[0]) <= 4 < max(map(len, wanted))
    generator = Generator(te_softmax.export_pretrained(model, tmp_path), device=device)
    assert token_ids(generator.generate(PROMPTS, max_new_tokens=20)) == wanted
