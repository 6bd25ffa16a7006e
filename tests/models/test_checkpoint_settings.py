"""What a checkpoint's config asks for is kept by its export."""

import json

import onnx
import pytest
import torch
import transformers

import te_softmax
from onnx_ops import Generator
from support.models import greedy, tiny, tiny_gpt2

TIED = ["BertForMaskedLM", "RobertaForMaskedLM", "DistilBertForMaskedLM", "GPT2"]
TIED += ["LlamaForCausalLM", "MistralForCausalLM", "Qwen2ForCausalLM"]


def make(name, **changes):
    return tiny_gpt2(**changes) if name == "GPT2" else tiny(name, **changes)


def tables(folder):
    """How many matrices have a row or a column for each token."""
    graph = onnx.load(folder / "model.onnx").graph
    tensors = [*graph.initializer, *(a.t for node in graph.node for a in node.attribute)]
    return sum(len(tensor.dims) == 2 and 257 in tensor.dims for tensor in tensors)


@pytest.mark.parametrize("name", TIED)
def test_tied_weights_are_stored_once(name, dtype, tmp_path):
    make(name, tie_word_embeddings=True).save_pretrained(tmp_path)
    assert tables(te_softmax.export_pretrained(tmp_path, tmp_path / "out", dtype=dtype)) == 1


@pytest.mark.parametrize("is_tied", [True, False])
def test_head_with_a_bias_and_a_hook(is_tied, tmp_path):
    model = tiny("LlamaForCausalLM", tie_word_embeddings=is_tied)
    model.lm_head.bias = torch.nn.Parameter(torch.randn(257))
    model.lm_head.register_forward_hook(lambda layer, inputs, logits: -logits)
    assert tables(te_softmax.export_pretrained(model, tmp_path)) == (1 if is_tied else 2)
    (result,) = Generator(tmp_path).generate([[5, 9]], max_new_tokens=6)
    assert [result.token_ids] == greedy(model, [[5, 9]], 6)


@pytest.mark.parametrize("name", ["BertForMaskedLM", "DistilBertModel", "GPT2", "LlamaForCausalLM"])
def test_settings_that_change_no_result(name, tmp_path):
    model, config = make(name), tmp_path / "config.json"
    model.save_pretrained(tmp_path)
    settings = {"output_attentions": True, "output_hidden_states": True, "return_dict": False}
    settings |= {"chunk_size_feed_forward": 4}
    config.write_text(json.dumps(json.loads(config.read_text()) | settings))
    loaded = type(model).from_pretrained(tmp_path)
    for source in (tmp_path, loaded):
        with pytest.warns(UserWarning, match="output_.* is set, but an export has no such output"):
            folder = te_softmax.export_pretrained(source, tmp_path / "out", verify=True)
        report = te_softmax.verify_pretrained(folder, model, max_length=33)
        assert report, str(report)
    assert loaded.config.output_attentions and not loaded.config.return_dict


def test_a_lack_of_memory_is_not_called_damage(checkpoint, tmp_path, monkeypatch):
    def allocate(*_, **__):
        torch.empty(2**60, dtype=torch.uint8)

    monkeypatch.setattr(transformers.GPT2LMHeadModel, "from_pretrained", allocate)
    with pytest.raises(ValueError, match="not enough memory"):
        te_softmax.export_pretrained(checkpoint, tmp_path / "out")


LLAMA_3 = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}


@pytest.mark.parametrize(
    ("rope", "context"),
    [
        ({"rope_type": "yarn", "original_max_position_embeddings": 64}, 256),
        ({"rope_type": "yarn", "original_max_position_embeddings": 40}, 160),
        ({"rope_type": "yarn"}, 256),
        ({"rope_type": "linear"}, 256),
        (LLAMA_3 | {"original_max_position_embeddings": 32}, 128),
    ],
)
def test_rotary_scaling_stretches_the_context(rope, context, device, tmp_path):
    rope = rope | {"factor": 4.0, "rope_theta": 100.0}
    model = tiny(
        "Qwen2ForCausalLM", max_position_embeddings=64, rope_parameters=rope, eos_token_id=None
    )
    generator = Generator(te_softmax.export_pretrained(model, tmp_path), device=device)
    prompts = [list(range(100)), list(range(context - 7))]
    results = generator.generate(prompts, max_new_tokens=8)
    assert [result.token_ids for result in results] == greedy(model, prompts, 8)
    with pytest.raises(ValueError, match=f"context of {context}"):
        generator.generate(prompts, max_new_tokens=9)
