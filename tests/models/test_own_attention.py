"""Models that have attention code of their own, or that read the mask on its way to ours."""

import copy
import warnings

import pytest
import torch
import transformers

import onnx_ops
import te_softmax
from support import model_types
from support.paths import Path, Wrapped, export, open_session
from te_softmax.huggingface import masks

OWN = ["bloom", "mpt", "gpt_neo"]
MIXED = ["bigbird_pegasus", "pegasus_x"]
pytestmark = pytest.mark.filterwarnings("ignore:te_softmax's kernels are not in use")


@pytest.fixture(autouse=True)
def registered():
    te_softmax.register_transformers()


def pair(model_type):
    config = model_types.configuration(model_type)
    return [model_types.build(config, name) for name in ("eager", "te_softmax")]


def assert_close(ours, eager):
    torch.testing.assert_close(ours, eager, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("model_type", [*OWN, "nllb-moe"])
def test_the_first_token_does_not_see_the_second(model_type):
    tokens = torch.tensor([[5, 6], [5, 7]])
    inputs = {"input_ids": tokens}
    if model_type == "nllb-moe":
        inputs = {"input_ids": tokens[[0, 0]], "decoder_input_ids": tokens}
    eager, ours = (model(**inputs).logits for model in pair(model_type))
    assert_close(ours[0, 0], ours[1, 0])
    assert_close(ours, eager)


@pytest.mark.parametrize("flag", [None, False, True])
@pytest.mark.parametrize("model_type", ["llama", "esm"])
def test_causality_comes_from_the_mask_function(model_type, flag):
    eager, ours = pair(model_type)
    flagged = [layer for layer in ours.modules() if hasattr(layer, "is_causal")]
    assert flagged
    for layer in flagged:
        if flag is None:
            del layer.is_causal
        else:
            layer.is_causal = flag
    assert_close(model_types.outputs(ours, None), model_types.outputs(eager, None))


def test_a_flag_that_transformers_never_reads_is_not_trusted():
    """BridgeTower's layers for pictures get no mask, and wrongly say that they are causal."""
    config = model_types.configuration("bridgetower")
    config.vision_config.image_size = 32
    inputs = {"input_ids": torch.randint(5, 99, (2, 6)), "pixel_values": torch.randn(2, 3, 32, 32)}
    model = transformers.AutoModel.from_config(config, attn_implementation="eager").eval()
    wanted, before = model(**inputs).image_features, onnx_ops.kernel_launches()
    model.set_attn_implementation("te_softmax")
    assert_close(model(**inputs).image_features, wanted)
    assert onnx_ops.kernel_launches() != before


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("model_type", ["bloom", "gpt_neo", "longt5", "pegasus_x", "doge", "t5"])
def test_generation(model_type, cache):
    tokens = torch.randint(5, 99, (2, 9))
    real = (torch.arange(9) >= torch.tensor([[3], [0]])).long()
    settings = {"min_new_tokens": 4, "max_new_tokens": 4, "cache_implementation": cache}
    settings |= {"pad_token_id": 0, "output_logits": True, "return_dict_in_generate": True}
    if model_type.endswith("t5"):
        settings["decoder_start_token_id"] = 0
    eager, ours = (
        model.generate(tokens, attention_mask=real, **settings).logits for model in pair(model_type)
    )
    assert_close(ours, eager)


@pytest.mark.parametrize("model_type", ["bloom", "mpnet", *MIXED])
def test_switching_a_built_model(model_type):
    model, _ = pair(model_type)
    wanted, before = model_types.outputs(model, "right"), onnx_ops.kernel_launches()
    model.set_attn_implementation("te_softmax")
    assert_close(model_types.outputs(model, "right"), wanted)
    assert (onnx_ops.kernel_launches() != before) == (model_type in MIXED)


def test_a_switch_that_misses_the_layers_is_warned_of():
    """In some versions of transformers, T5's stacks keep their own copy of the setting."""
    model, _ = pair("t5")
    before = onnx_ops.kernel_launches()
    with warnings.catch_warnings(record=True, action="always") as said:
        model.set_attn_implementation("te_softmax")
    model_types.outputs(model, None)
    is_warned = any("did not reach its attention layers" in str(w.message) for w in said)
    assert is_warned == (onnx_ops.kernel_launches() == before)


def test_each_part_of_a_joined_model_runs_its_own_way():
    parts = [model_types.configuration(name) for name in ("mpnet", "gpt2")]
    config = transformers.EncoderDecoderConfig.from_encoder_decoder_configs(*parts)
    load = transformers.AutoModelForSeq2SeqLM.from_config
    eager = load(copy.deepcopy(config), attn_implementation="eager").eval()
    with pytest.warns(UserWarning, match="EncoderDecoderModel's MPNetSelfAttention") as said:
        ours = load(config, attn_implementation="te_softmax").eval()
    ours.load_state_dict(eager.state_dict())
    before = onnx_ops.kernel_launches()
    assert_close(model_types.outputs(ours, "right"), model_types.outputs(eager, "right"))
    assert len(said) == 1
    assert onnx_ops.kernel_launches() != before


def test_no_other_model_is_warned_of():
    with warnings.catch_warnings(action="error", category=UserWarning):
        model_types.build(model_types.configuration("bloom"), "eager")
        pair("llama")


@pytest.mark.parametrize("model_type", ["bloom", "mpnet"])
def test_export(model_type, dynamo):
    eager, ours = pair(model_type)
    inputs = torch.randint(5, 99, (2, 6)), (torch.arange(6) < torch.tensor([[4], [6]])).long()
    logits = Wrapped(lambda tokens, mask: ours(tokens, attention_mask=mask, use_cache=False).logits)
    logits.model = ours
    session = open_session(export(logits, inputs, fused=False, dynamo=dynamo), "cpu", library=False)
    (out,) = session.run(None, {"x0": inputs[0].numpy(), "x1": inputs[1].numpy()})
    assert_close(torch.from_numpy(out), eager(inputs[0], attention_mask=inputs[1]).logits)


@pytest.mark.parametrize("by_layer", [False, True])
@pytest.mark.parametrize("model_type", ["llama", "bloom"])
def test_compile(model_type, by_layer):
    torch.compiler.reset()
    eager, ours = pair(model_type)
    layers = ours.base_model.h if model_type == "bloom" else ours.base_model.layers
    for part in layers if by_layer else [ours]:
        part.compile(backend="aot_eager", fullgraph=model_type == "llama")
    assert_close(model_types.outputs(ours, "right"), model_types.outputs(eager, "right"))


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("model_type", ["llama", "bert"])
def test_a_mask_that_only_we_read_is_never_stored(model_type, reentrant, monkeypatch):
    monkeypatch.setattr(masks.Rule, "additive", lambda *_: pytest.fail("the mask was stored"))
    _, model = pair(model_type)
    model.train().gradient_checkpointing_enable({"use_reentrant": reentrant})
    tokens, before = torch.randint(5, 99, (2, 6)), onnx_ops.kernel_launches()
    model(tokens, attention_mask=tokens > 20, labels=tokens).loss.backward()
    assert onnx_ops.kernel_launches() != before


def attend_evenly(value):
    """Causal attention with equal scores, under a mask in which someone then hides key 1."""
    mask = masks.make_mask(batch_size=1, q_length=3, kv_length=3, device=value.device)
    mask[..., 1] = -torch.inf
    attend, zeros = transformers.AttentionInterface()["te_softmax"], torch.zeros_like(value)
    return attend(torch.nn.Module(), zeros, zeros, value, mask)[0]


def test_a_mask_that_is_written_to_means_what_was_written(dynamo):
    value = torch.eye(3)[None, None]
    wanted = torch.tensor([[1, 0, 0], [1, 0, 0], [0.5, 0, 0.5]])[None, :, None]
    assert_close(attend_evenly(value), wanted)
    exported = Path("kernel", "cpu").prepare(attend_evenly, [value], dynamo=dynamo)
    assert_close(exported(value), wanted)


@pytest.mark.download
def test_mpnet_ignores_its_padding():
    name = "sentence-transformers/all-mpnet-base-v2"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    texts = ["A cat.", "The quick brown fox jumps over the lazy dog. " * 6]
    alone = tokenizer(texts[0], return_tensors="pt")
    eager = transformers.AutoModel.from_pretrained(name, attn_implementation="eager")
    with pytest.warns(UserWarning, match="kernels are not in use in MPNetModel"):
        ours = transformers.AutoModel.from_pretrained(name, attn_implementation="te_softmax")
    with torch.no_grad():
        wanted = eager(**alone)[0][0]
        padded = ours(**tokenizer(texts, padding=True, return_tensors="pt"))[0][0]
    assert_close(padded[: len(wanted)], wanted)
