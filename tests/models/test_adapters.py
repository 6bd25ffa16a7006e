"""PEFT's adapters are merged on a copy, and the folder matches the model that was never merged."""

import pytest
import torch
import transformers

import onnx_ops
import te_softmax
from support.models import byte_tokenizer, greedy, tiny, tiny_gpt2

peft = pytest.importorskip("peft")
PROMPTS = [[5, 9, 200], [77]]


def adapted(model, **options):
    model = peft.get_peft_model(model, peft.LoraConfig(r=2, **options))
    for weight in model.parameters():
        if weight.requires_grad:
            weight.data += 0.2 * torch.randn_like(weight)
    return model.eval()


def tokens(folder):
    results = onnx_ops.Generator(folder, device="cpu").generate(PROMPTS, max_new_tokens=8)
    return [result.token_ids for result in results]


@pytest.mark.parametrize(
    "options",
    [
        {"target_modules": "all-linear", "use_dora": True},
        {"target_modules": ["lm_head"], "modules_to_save": ["norm"]},  # whose weight is tied
    ],
)
def test_a_loaded_model_is_left_as_it_is(options, tmp_path):
    model = adapted(tiny("LlamaForCausalLM", tie_word_embeddings=True), **options)
    wanted = greedy(model, PROMPTS, 8)
    before = {name: weight.clone() for name, weight in model.state_dict().items()}
    assert tokens(te_softmax.export_pretrained(model, tmp_path)) == wanted
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    with model.disable_adapter():
        assert tokens(te_softmax.export_pretrained(model, tmp_path)) == greedy(model, PROMPTS, 8)
        assert tokens(tmp_path) != wanted


def saved(base, folder, **options):
    for part in (base, byte_tokenizer()):
        part.save_pretrained(folder / "base")
    loader = options.pop("loader", transformers.AutoModelForCausalLM.from_pretrained)
    model = adapted(loader(folder / "base"), **options)
    model.save_pretrained(folder / "adapter")
    return model


def test_an_adapters_folder(tmp_path, run):
    model = saved(tiny_gpt2(), tmp_path, task_type="CAUSAL_LM", fan_in_fan_out=True)
    run("export", tmp_path / "adapter", tmp_path / "out")
    assert tokens(tmp_path / "out") == greedy(model, PROMPTS, 8) != greedy(tiny_gpt2(), PROMPTS, 8)
    assert (tmp_path / "out/tokenizer.json").is_file()


def test_a_half_model_keeps_a_small_adapter(tmp_path):
    model = adapted(tiny("LlamaForCausalLM").bfloat16(), target_modules="all-linear")
    for name, weight in model.named_parameters():
        weight.data *= 0.01 if "lora_B" in name else 1
    generator = onnx_ops.Generator(te_softmax.export_pretrained(model, tmp_path), device="cpu")
    wanted = model.float()(torch.tensor(PROMPTS[:1])).logits[:, -1]
    actual = generator.new_batch(1, 8).start(PROMPTS[:1])
    torch.testing.assert_close(torch.from_numpy(actual), wanted, atol=1e-4, rtol=0)


def test_replicated_layers(tmp_path):
    options = {"target_modules": "all-linear", "layer_replication": [(0, 2), (1, 2)]}
    model = adapted(tiny("LlamaForCausalLM"), **options)
    assert tokens(te_softmax.export_pretrained(model, tmp_path)) == greedy(model, PROMPTS, 8)


def test_an_adapter_with_more_tokens(tmp_path):
    def loader(path):
        model = transformers.AutoModelForCausalLM.from_pretrained(path)
        model.resize_token_embeddings(300)
        return model

    model = saved(tiny("LlamaForCausalLM"), tmp_path, target_modules=["q_proj"], loader=loader)
    folder = te_softmax.export_pretrained(tmp_path / "adapter", tmp_path / "out")
    assert onnx_ops.Generator(folder, device="cpu").manifest.vocab_size == 300
    assert tokens(folder) == greedy(model, PROMPTS, 8)


def test_a_model_beside_the_adapter_is_its_base(tmp_path):
    saved(tiny_gpt2(), tmp_path, fan_in_fan_out=True)
    other = tiny_gpt2()
    other.transformer.ln_f.weight.data *= -1
    other.save_pretrained(tmp_path / "adapter")
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "adapter")
    folder = te_softmax.export_pretrained(tmp_path / "adapter", tmp_path / "out")
    assert tokens(folder) == greedy(model, PROMPTS, 8)


def test_the_cached_export_follows_the_base(tmp_path, run, monkeypatch):
    monkeypatch.setenv("TE_SOFTMAX_CACHE", str(tmp_path / "cache"))
    saved(tiny_gpt2(), tmp_path, fan_in_fan_out=True)
    command = "generate", tmp_path / "adapter", "--prompt", "a", "--max-new-tokens", 2
    assert ["Exporting" in run(*command).err for _ in range(2)] == [True, False]
    tiny_gpt2().save_pretrained(tmp_path / "base")
    assert "Exporting" in run(*command).err


def test_an_adapter_that_brings_a_head(tmp_path):
    def loader(path):
        return transformers.AutoModelForSequenceClassification.from_pretrained(path, num_labels=5)

    model = saved(tiny("BertModel"), tmp_path, task_type="SEQ_CLS", loader=loader)
    folder = te_softmax.export_pretrained(tmp_path / "adapter", tmp_path / "out")
    wanted = model(torch.tensor([byte_tokenizer().encode("good")])).logits
    actual = onnx_ops.Encoder(folder, device="cpu").logits(["good"])
    torch.testing.assert_close(torch.from_numpy(actual), wanted, atol=1e-4, rtol=0)


def test_virtual_tokens_are_refused(tmp_path):
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
    with pytest.raises(ValueError, match=r"PROMPT_TUNING.*tokens of its own"):
        te_softmax.export_pretrained(peft.get_peft_model(tiny_gpt2(), config), tmp_path)
