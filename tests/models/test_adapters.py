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
