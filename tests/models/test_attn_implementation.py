"""`attn_implementation="te_softmax"` against transformers' eager attention."""

import pytest
import torch
import transformers

import onnx_ops
import te_softmax
from support.models import greedy, tiny_gpt2
from support.paths import Wrapped, export, open_session

SIZES = {"vocab_size": 99, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 4, "initializer_range": 0.3}
DECODER = SIZES | {"num_key_value_heads": 2, "head_dim": 8}
MODELS = {
    "gpt2": lambda: tiny_gpt2(attn_pdrop=0.0, scale_attn_by_inverse_layer_idx=True),
    "llama": lambda: transformers.LlamaForCausalLM(transformers.LlamaConfig(**DECODER)),
    "mistral": lambda: transformers.MistralForCausalLM(
        transformers.MistralConfig(**DECODER, sliding_window=4)
    ),
    "gemma2": lambda: transformers.Gemma2ForCausalLM(
        transformers.Gemma2Config(**DECODER, sliding_window=4, attn_logit_softcapping=0.5)
    ),
    "bert": lambda: transformers.BertForMaskedLM(transformers.BertConfig(**SIZES)),
}
# Attention's is their only dropout.
DROPPING = {
    "gpt2": lambda: tiny_gpt2(attn_pdrop=0.3, embd_pdrop=0.0, resid_pdrop=0.0),
    "llama": lambda: transformers.LlamaForCausalLM(
        transformers.LlamaConfig(**DECODER, attention_dropout=0.3)
    ),
    "bert": lambda: transformers.BertForMaskedLM(
        transformers.BertConfig(**SIZES, attention_probs_dropout_prob=0.3, hidden_dropout_prob=0.0)
    ),
}


def both(model, run):
    te_softmax.register_transformers()
    results = []
    for name in ("eager", "te_softmax"):
        model.set_attn_implementation(name)
        before = onnx_ops.kernel_launches()
        results.append(run(model.eval()))
        assert (onnx_ops.kernel_launches() != before) == (name == "te_softmax")
    return results


@pytest.mark.parametrize("padding", [None, "left", "right"])
@pytest.mark.parametrize("name", MODELS)
def test_logits(name, padding, device):
    tokens = torch.randint(99, (2, 11), device=device)
    real = torch.ones_like(tokens)
    real[0, {None: slice(0), "left": slice(4), "right": slice(7, None)}[padding]] = 0
    mask = real if padding else None
    results = both(
        MODELS[name]().to(device),
        lambda model: model(tokens, attention_mask=mask).logits[real == 1],
    )
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("name", ["gpt2", "llama", "mistral"])
def test_generation(name, cache):
    prompts = [[3, 4, 5], list(range(20, 29))]
    eager, ours = both(
        MODELS[name](), lambda model: greedy(model, prompts, 8, cache_implementation=cache)
    )
    assert eager == ours


def test_additive_mask_of_four_axes():
    tokens, mask = torch.randint(99, (2, 6)), torch.randn(2, 1, 6, 6)
    results = both(MODELS["llama"](), lambda model: model(tokens, attention_mask=mask).logits)
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)


def gradients(model, tokens, real):
    model.zero_grad()
    loss = model(tokens, attention_mask=real, labels=tokens.masked_fill(real == 0, -100)).loss
    loss.backward()
    return torch.cat([p.grad.flatten() for p in model.parameters()])


def right_padded(device):
    real = torch.arange(11, device=device) < torch.tensor([[7], [11]], device=device)
    return torch.randint(1, 99, (2, 11), device=device), real.long()


@pytest.mark.parametrize("name", MODELS)
def test_gradients(name, device):
    batch = right_padded(device)
    results = both(MODELS[name]().to(device), lambda model: gradients(model, *batch))
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("name", ["gpt2", "llama", "bert"])
def test_training_with_dropout_repeats_under_checkpointing(name, autocast, device):
    te_softmax.register_transformers()
    model, batch = DROPPING[name]().to(device).train(), right_padded(device)
    model.set_attn_implementation("te_softmax")

    def step(seed):
        torch.manual_seed(seed)
        # Autocast would cache casts of a checkpoint's inputs, and sum their gradients differently.
        with torch.autocast(device, torch.bfloat16, enabled=autocast, cache_enabled=False):
            return gradients(model, *batch)

    wanted = step(1)
    assert wanted.isfinite().all()
    assert not torch.allclose(step(2), wanted, atol=1e-2)
    for reentrant in (False, True):
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        torch.testing.assert_close(step(1), wanted)


@pytest.mark.parametrize("name", ["gpt2", "llama", "bert"])
def test_gradients_under_autocast(name, device):
    model, batch = MODELS[name]().to(device), right_padded(device)
    truth, _ = both(model, lambda model: gradients(model, *batch))
    with torch.autocast(device, torch.bfloat16, cache_enabled=False):
        eager, ours = both(model, lambda model: gradients(model, *batch))
    assert (ours - truth).norm() <= 3 * (eager - truth).norm()


@pytest.mark.parametrize("name", ["gpt2", "bert"])
def test_export(name, dynamo):
    te_softmax.register_transformers()
    model = MODELS[name]().eval()
    model.set_attn_implementation("te_softmax")
    logits = Wrapped(
        lambda tokens, mask: model(tokens, attention_mask=mask, use_cache=False).logits
    )
    logits.model = model
    example = [torch.randint(99, (2, 5)), torch.ones(2, 5, dtype=torch.int64)]
    file = export(
        logits, example, fused=True, dynamo=dynamo, dynamic=[{0: "batch", 1: "length"}] * 2
    )
    assert b"MaskedAttention" in file
    tokens, mask = torch.randint(99, (3, 9)), (torch.rand(3, 9) < 0.8).long()
    (out,) = open_session(file, "cpu", library=True).run(
        None, {"x0": tokens.numpy(), "x1": mask.numpy()}
    )
    torch.testing.assert_close(torch.from_numpy(out), logits(tokens, mask), atol=1e-4, rtol=1e-4)
