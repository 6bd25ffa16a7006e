"""GPT-2's settings survive its export, which leaves the model as it was."""

import pytest
import torch

import te_softmax
from onnx_ops import Generator
from support.generation import PROMPTS, token_ids
from support.models import greedy, tiny_gpt2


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
    assert token_ids(results) == greedy(model, PROMPTS, 10)
    assert results[0].text is None


def test_export_leaves_the_model_alone(tmp_path):
    model = tiny_gpt2().train()
    before = str(model), model.config.to_dict(), model.config._attn_implementation
    te_softmax.export_pretrained(model, tmp_path, dtype="fp16")
    assert (str(model), model.config.to_dict(), model.config._attn_implementation) == before
    assert model.training and model.dtype == torch.float32


def test_a_head_with_a_bias(tmp_path):
    model = tiny_gpt2()
    model.lm_head = torch.nn.Linear(64, 257)
    model.lm_head.bias.data.normal_()
    results = Generator(te_softmax.export_pretrained(model, tmp_path)).generate([[1, 2, 3]])
    assert token_ids(results) == greedy(model, [[1, 2, 3]], 32)
