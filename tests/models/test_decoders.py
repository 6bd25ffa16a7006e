"""Llama-style decoders against transformers' own generation."""

import pytest
import torch
import transformers

import te_softmax
from onnx_ops import Generator
from onnx_ops.graph import files
from support.generation import token_ids
from support.models import CHAT_TEMPLATE, byte_tokenizer, greedy, tiny

PROMPTS = [[5, 9, 200], list(range(10, 50)), [77]]
LLAMA_3 = {"rope_type": "llama3", "rope_theta": 500.0, "factor": 8.0, "low_freq_factor": 1.0}
LLAMA_3 |= {"high_freq_factor": 4.0, "original_max_position_embeddings": 16}
MODELS = {
    "llama": ("LlamaForCausalLM", {"tie_word_embeddings": True}),
    "llama 3": (
        "LlamaForCausalLM",
        {"rope_parameters": LLAMA_3, "head_dim": 16, "num_key_value_heads": 1},
    ),
    "mistral": ("MistralForCausalLM", {"sliding_window": 7}),
    "qwen2": (
        "Qwen2ForCausalLM",
        {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1},
    ),
}


def model_of(name, **more):
    return tiny(MODELS[name][0], **MODELS[name][1], **more)


@pytest.mark.parametrize("name", MODELS)
def test_tokens_equal_transformers(name, device, tmp_path):
    model = model_of(name, eos_token_id=None)
    te_softmax.export_pretrained(model, tmp_path)
    wanted = greedy(model, PROMPTS, 20)
    assert len(set(wanted[1])) > 8
    for fused, chunk in ((True, 1024), (False, 1024), (True, 13), (True, 1)):
        generator = Generator(tmp_path, device=device, fused=fused, prompt_chunk=chunk)
        assert token_ids(generator.generate(PROMPTS, max_new_tokens=20)) == wanted


def test_chunks_do_not_change_the_draws(device, tmp_path):
    te_softmax.export_pretrained(model_of("llama"), tmp_path)
    whole, chunked = (
        Generator(tmp_path, device=device, prompt_chunk=chunk).generate(
            PROMPTS, max_new_tokens=5, temperature=1.0, seed=1
        )
        for chunk in (1024, 7)
    )
    assert whole == chunked


@pytest.mark.parametrize("half", [torch.float16, torch.bfloat16])
def test_half_precision_keeps_rotary_frequencies_whole(half, device, tmp_path):
    model = model_of("qwen2", initializer_range=0.1, max_position_embeddings=3000)
    graph = files.load(
        te_softmax.export_pretrained(model, tmp_path, dtype=half) / "model.onnx"
    ).graph
    constants = [
        node.attributes.get_tensor("value") for node in graph if node.op_type == "Constant"
    ]
    constants += [value.const_value for value in graph.initializers.values()]
    frequencies = model.model.rotary_emb.inv_freq.numpy().tobytes()
    assert any(tensor.tobytes() == frequencies for tensor in constants if tensor is not None)
    if (half, device) != (torch.bfloat16, "cpu"):
        report = te_softmax.verify_pretrained(tmp_path, model, device=device)
        assert report, str(report)


def test_large_weights_lie_in_one_file_beside_the_graph(device, tmp_path, monkeypatch):
    monkeypatch.setattr(files, "_LARGEST_INSIDE", 1000)
    model = model_of("llama")
    te_softmax.export_pretrained(model, tmp_path)
    assert {path.name for path in tmp_path.iterdir()} == {
        "model.onnx",
        "model.onnx.data",
        "te_softmax.json",
    }
    assert token_ids(
        Generator(tmp_path, device=device).generate(PROMPTS, max_new_tokens=4)
    ) == greedy(model, PROMPTS, 4)


def test_chat_template(tmp_path):
    model, tokenizer = model_of("llama", max_position_embeddings=200), byte_tokenizer()
    with pytest.raises(ValueError, match="no chat template"):
        Generator(te_softmax.export_pretrained(model, tmp_path, tokenizer=tokenizer)).generate(
            [[{"role": "user", "content": ""}]]
        )
    tokenizer.chat_template = CHAT_TEMPLATE
    generator = Generator(
        te_softmax.export_pretrained(model, tmp_path, tokenizer=tokenizer), device="cpu"
    )
    turns = zip(
        ["system", "user", "assistant", "user"], ["Be <brief>", "é?", "No", "Why"], strict=True
    )
    messages = [{"role": role, "content": text} for role, text in turns]
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    assert token_ids(generator.generate([messages], max_new_tokens=9)) == greedy(model, [prompt], 9)
    for prompts, message in [
        ([[{"role": "tool", "content": ""}]], "refuses this conversation: no tools"),
        ([[{"content": ""}]], "a dict with a role"),
        (messages, "a list of conversations"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            generator.generate(prompts)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (transformers.T5Config, "'t5'.*cross-attention"),
        (transformers.MixtralConfig, "'mixtral'.*experts"),
        (transformers.MambaConfig, "'mamba'.*(hybrid|state-space)"),
        (lambda: transformers.BertConfig(is_decoder=True), "'bert'.*as a decoder"),
        (
            lambda: transformers.BertConfig(architectures=["BertForMultipleChoice"]),
            "BertForMultipleChoice; pass a task",
        ),
        (
            lambda: transformers.LlamaConfig(
                rope_parameters={"rope_type": "dynamic", "factor": 2.0}
            ),
            "'llama'.*'dynamic' rotary",
        ),
    ],
)
def test_refused_by_name_before_any_weight_is_read(config, message, tmp_path):
    config().save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=message):
        te_softmax.export_pretrained(tmp_path, tmp_path / "out")
    assert not (tmp_path / "out").exists()
