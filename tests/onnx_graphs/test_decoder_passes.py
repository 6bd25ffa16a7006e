"""The rewrites that leave a decode step with few nodes keep its meaning."""

import contextlib
import shutil
from collections import Counter
from functools import partial

import numpy as np
import onnx
import onnx.parser
import onnx.reference
import onnx_ir as ir
import pytest
import torch

import onnx_ops
import te_softmax
from onnx_ops import Generator
from onnx_ops.artifact.manifest import Manifest
from onnx_ops.graph import files
from onnx_ops.graph.in_place import ModelFile
from onnx_ops.ops.functions import add_functions
from onnx_ops.passes import decode_step, layers, tuning
from onnx_ops.passes.angles import Angles
from support.families import DECODERS, family
from support.models import greedy, tiny, tiny_gpt2
from support.paths import export, open_session, run_bound

HEADS, KV_HEADS, SIZE, V_SIZE = 4, 2, 8, 16
WIDTHS = [HEADS * SIZE, KV_HEADS * SIZE, KV_HEADS * V_SIZE]
DYNAMIC = [
    {0: "batch", 1: "tokens"},
    {0: "batch", 2: "slots"},
    {0: "batch", 2: "slots"},
    {0: "batch"},
]


def layer(qkv, k_cache, v_cache, lengths, cut=lambda qkv: qkv.split(WIDTHS, -1)):
    q, k, v = (
        t.view(*qkv.shape[:2], -1, size).transpose(1, 2)
        for t, size in zip(cut(qkv), (SIZE, SIZE, V_SIZE), strict=True)
    )
    out = te_softmax.cached_attention(q, k, v, k_cache, v_cache, lengths)
    return out.transpose(1, 2).reshape(*qkv.shape[:2], -1), k_cache, v_cache


def keys_first(*inputs):
    def cut(qkv):
        k, q, v = qkv.split([WIDTHS[1], WIDTHS[0], WIDTHS[2]], -1)
        return q, k, v

    return layer(*inputs, cut=cut)


def scaled_queries(*inputs):
    def cut(qkv):
        q, k, v = qkv.split(WIDTHS, -1)
        return 2 * q, k, v

    return layer(*inputs, cut=cut)


def layer_inputs(batch, tokens):
    caches = [torch.randn(batch, KV_HEADS, 30, size) for size in (SIZE, V_SIZE)]
    return [torch.randn(batch, tokens, sum(WIDTHS)), *caches, torch.arange(batch) * 3]


@pytest.mark.parametrize("function", [layer, keys_first, scaled_queries])
def test_projection_is_taken_whole_only_where_that_means_the_same(function, dynamo, device):
    model = export(function, layer_inputs(2, 3), fused=True, dynamo=dynamo, dynamic=DYNAMIC)
    types = [node.op_type for node in onnx.load_from_string(model).graph.node]
    if function is layer:
        assert [t for t in types if t != "Identity"] == ["StackedCachedAttention"]
    else:
        assert "CachedAttention" in types
    for library in (True, False):
        session = open_session(model, device, library=library)
        for batch, tokens in ((1, 1), (3, 20)):
            inputs = [t.to(device) for t in layer_inputs(batch, tokens)]
            wanted = function(*(t.clone() for t in inputs))
            outputs = [torch.empty_like(t) for t in wanted]
            run_bound(session, inputs, outputs)
            torch.testing.assert_close(outputs, list(wanted))


def test_exported_graph(exported):
    graph = onnx.load(exported / "model.onnx").graph
    types = Counter(node.op_type for node in graph.node)
    assert types["MaskedStackedCachedAttention"] == 2
    assert not types.keys() & {"Transpose", "Split", "Reshape", "Shape", "Concat"}
    assert {node.domain for node in graph.node} == {"", "te_softmax"}
    assert sum(list(weight.dims) in ([257, 64], [64, 257]) for weight in graph.initializer) == 1


GPT_2 = {"NormedBiasedLinear": 4, "BiasedAddedLinear": 4, "NormedHead": 1, "MatMul": 0, "Add": 0}
GPT_2 |= {"Lookup": 1, "AddedLookup": 1}
LLAMA = {"NormedStackedLinear": 2, "Rotate": 2, "NormedGatedLinear": 2, "AddedLinear": 4}
LEAN = dict.fromkeys(["Transpose", "Slice", "Pow", "Cos", "MatMul", "Gemm", "Add"], 0)
BIASED = {"NormedBiasedStackedLinear": 2, "NormedBiasedGatedLinear": 2, "BiasedAddedLinear": 4}
# Widths that our kernels do not take
ODD_GPT_2 = {"SkipLayerNormalization": 5, "MatMul": 8, "FastGelu": 2}
ODD_LLAMA = {"SkipSimplifiedLayerNormalization": 4, "RotaryEmbedding": 4, "Pow": 0, "Cos": 0}
YARN = {"rope_type": "yarn", "factor": 2.0, "rope_theta": 100.0}
llama = partial(tiny, "LlamaForCausalLM", head_dim=16)


def tuned_types(model, folder, monkeypatch):
    """Tunes the folder's file, and runs it on the CPU with the fallbacks of our nodes."""
    path = te_softmax.export_pretrained(model, folder) / "model.onnx"
    monkeypatch.setattr(layers, "_FLOAT32_SUMS_SINCE", (0, 0))
    tuned = ir.load(path)
    decode_step.fuse_layers(tuned, Manifest.read(folder).position_count)
    add_functions(tuned)
    ir.save(tuned, path)

    prompts, generator = [[5, 9, 100, 3], [7, 1]], Generator(folder, device="cpu", fused=False)
    results = generator.generate(prompts, max_new_tokens=4, repetition_penalty=1)
    assert [result.token_ids for result in results] == greedy(model, prompts, 4)
    wanted = [model(torch.tensor([prompt])).logits[0, -1].detach() for prompt in prompts]
    logits = generator.new_batch(2, 8).start(prompts)
    np.testing.assert_allclose(logits, np.stack(wanted), atol=1e-4)
    return Counter(node.op_type for node in tuned.graph)


@pytest.mark.parametrize(
    ("make", "counts"),
    [
        (tiny_gpt2, GPT_2),
        (llama, LLAMA | LEAN),
        (partial(llama, attention_bias=True, mlp_bias=True), BIASED | LEAN),
        (partial(tiny, "Qwen2ForCausalLM", rope_parameters=YARN, head_dim=16), LEAN),
        (partial(tiny, "MistralForCausalLM", sliding_window=2, head_dim=16), LLAMA | LEAN),
        (partial(family, "qwen3"), {"NormedRotate": 2, "Norm": 0} | LEAN),
        (partial(family, "gemma3_text"), {"NormedRotate": 2, "AddedNorm": 4, "Norm": 0} | LEAN),
        (partial(llama, head_dim=8), {"Linear": 6, "RotaryEmbedding": 4, "Transpose": 0}),
        (partial(tiny_gpt2, n_embd=36, n_inner=44), ODD_GPT_2),
        (partial(llama, hidden_size=36, head_dim=10, intermediate_size=44), ODD_LLAMA),
    ],
    ids=[
        "gpt2",
        "llama",
        "biased",
        "qwen2",
        "mistral",
        "qwen3",
        "gemma3",
        "small-heads",
        "odd-gpt2",
        "odd-llama",
    ],
)
def test_tuning_leaves_few_nodes(make, counts, tmp_path, monkeypatch):
    model = make()
    for weight in model.parameters():
        weight.data += 0.1 * torch.randn_like(weight)
    types = tuned_types(model, tmp_path, monkeypatch)
    assert {name: types[name] for name in counts} == counts
    assert not types.keys() & {"Greater", "Less", "Or"}  # a batch checks its tokens on the host


LONG = {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [2.0] * 8}
# At sizes like their checkpoints', where what turns is a multiple of 16
WHOLLY_FUSED = {
    "phi": {"hidden_size": 128, "qk_layernorm": False},
    "phi3": {"rope_parameters": LONG | {"original_max_position_embeddings": 40}},
    "gpt_neox": {"hidden_size": 256},
    "gptj": {"n_embd": 128, "rotary_dim": 16},
    "stablelm": {"hidden_size": 256, "qk_layernorm": False},
    "cohere": {"use_qk_norm": False},
}


@pytest.mark.parametrize("name", WHOLLY_FUSED)
def test_other_ways_to_cut_and_turn_heads(name, tmp_path, monkeypatch):
    assert tuned_types(family(name, **WHOLLY_FUSED[name]), tmp_path, monkeypatch)["Rotate"] == 2
    assert tuning.unfused(ir.load(tmp_path / "model.onnx")) == {}


@pytest.mark.parametrize("weights", ["int8", "int4"])
@pytest.mark.parametrize("is_tied", [True, False])
def test_quantised_layers_read_the_files_own_bytes(weights, is_tied, tmp_path):
    sizes = {"hidden_size": 64, "intermediate_size": 2080, "vocab_size": 272}
    model = llama(tie_word_embeddings=is_tied, mlp_bias=True, **sizes)
    path = te_softmax.export_pretrained(model, tmp_path, weights=weights) / "model.onnx"
    tuned = ModelFile(path).load()
    assert tuning.tune(tuned, 70) == {}
    types, kind = Counter(node.op_type for node in tuned.graph), weights.capitalize()
    assert types[f"Normed{kind}StackedLinear"] == types[f"NormedBiased{kind}GatedLinear"] == 2
    assert types["NormedInt8Head" if is_tied else "NormedInt8Linear"] == 1
    assert types["MaskedRotaryCachedAttention"] == 2 and not types["DequantizeLinear"]
    assert types["Int8Lookup"] == 1
    large = [
        v.const_value for v in tuned.graph.initializers.values() if v.const_value.nbytes > 2**16
    ]
    assert large and all(isinstance(tensor, ir.ExternalTensor) for tensor in large)

    feeds = {"input_ids": np.array([[5, 9, 100]]), "position_ids": np.arange(3)[None]}
    feeds |= {"attention_mask": np.ones((1, 3), bool), "lengths": np.array([0])}
    for name in Manifest.read(tmp_path).cache_shapes("past"):
        feeds[name] = np.zeros((1, 2, 3, 16), np.float32)
    files.save(tuned, tmp_path / "tuned.onnx")
    actual, wanted = (
        session.run(None, feeds)[0]
        for session in (
            onnx_ops.session(tmp_path / "tuned.onnx", device="cpu", fused=False),
            onnx.reference.ReferenceEvaluator(onnx_ops.inline(onnx.load(path))),
        )
    )
    np.testing.assert_allclose(actual, wanted, atol=1e-3)


def test_sums_of_unknown_shapes_are_left_alone():
    model = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["": 18]>
    g (float[n] x, int64[m] shape) => (float[] y) {
      a = Reshape(x, shape) b = Neg(a) y = Add(b, a)
    }""")
    tuning.tune(tuned := ir.from_proto(model), 8)
    assert [node.op_type for node in tuned.graph] == ["Reshape", "Neg", "Add"]


def test_sizes_are_read_from_the_positions():
    model = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["": 18]>
    g (int64[b, t] input_ids, int64[b, t] position_ids, bool[b, s] mask) => (int64 y) {
      x = Neg(input_ids) sizes = Shape(x) first = Constant<value_int = 0>() y = Gather(sizes, first)
    }""")
    tuning.tune(tuned := ir.from_proto(model), 8)
    assert [x.name for x in tuned.graph.inputs if x.uses()] == ["position_ids"]


@pytest.mark.parametrize(("name", "powers"), [("gemma", 0), ("llama", 5)])
def test_bfloat16_norms_that_onnx_runtime_would_fuse_in_vain(name, powers, tmp_path):
    model = ir.load(
        te_softmax.export_pretrained(family(name, num_hidden_layers=2), tmp_path, dtype="bfloat16")
        / "model.onnx"
    )
    assert sum(node.op_type == "Pow" for node in model.graph) == powers
    assert tuning.tune(model, 16) == {}


def test_angles_from_frequencies_in_bfloat16():
    """As `model.to(torch.bfloat16)` leaves them. The CPU provider cannot expand that type."""
    model = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["": 20]>
    g (int64[b, t] position_ids) => (float[b, t, 2] cos) <bfloat16[2] half = {16128, 16128}> {
      last = Constant<value_ints = [2]>() column = Unsqueeze(position_ids, last)
      sizes = Shape(column) spread = Expand(half, sizes) wide = Cast<to = 1>(spread)
      places = Cast<to = 1>(column) angles = Mul(places, wide) cos = Cos(angles)
    }""")
    model = ir.from_proto(model)
    table = Angles(model, 9).table(tuple(model.graph.outputs), False)
    np.testing.assert_allclose(table.rows[:, 0], np.cos(np.arange(9) / 2), atol=1e-6)


def test_attention_that_the_export_has_stacked_overlaps_too(exported):
    tuning.tune(model := ir.load(exported / "model.onnx"), 192)
    nodes = [node for node in model.graph if "Attention" in node.op_type]
    assert [node.attributes.get_int("overlaps") for node in nodes] == [1, 1]


def test_equal_weights_are_fused_too(tmp_path, monkeypatch):
    types = tuned_types(tiny_gpt2(), tmp_path, monkeypatch)  # whose biases are all zeros
    assert {name: types[name] for name in GPT_2} == GPT_2


@pytest.mark.parametrize("name", DECODERS)
def test_tuning_keeps_every_familys_logits(name, tmp_path, monkeypatch):
    tuned_types(family(name), tmp_path, monkeypatch)
    has_other_sums = pytest.raises(ValueError, match="invariant=True does not work")
    with has_other_sums if name in ("opt", "cohere") else contextlib.nullcontext():
        tuning.make_invariant(ir.load(tmp_path / "model.onnx"))


def test_activations_whose_squares_overflow_float16(device, tmp_path):
    model = tiny("LlamaForCausalLM", hidden_size=256, initializer_range=0.05)
    model.model.embed_tokens.weight.data[:, 3] = 20000
    te_softmax.export_pretrained(model, tmp_path, dtype="float16")
    logits = Generator(tmp_path, device=device).new_batch(1, 8).start([[5, 9]])
    wanted = model(torch.tensor([[5, 9]])).logits[:, -1].detach()
    np.testing.assert_allclose(logits, wanted, atol=0.01 * wanted.abs().max().item())


def test_steps_past_the_context_are_refused(exported):
    batch = Generator(exported).new_batch(1, 300)
    batch.start([[1] * 192])
    with pytest.raises(ValueError, match="exceed the model's context of 192"):
        batch.step([1])


def test_weights_beside_the_file(exported, device, tmp_path):
    path = shutil.copytree(exported, tmp_path / "a copy") / "model.onnx"
    onnx.save(onnx.load(path), path, save_as_external_data=True, location="weights")
    results = Generator(path.parent, device=device).generate([[5, 9]], max_new_tokens=6)
    assert [results[0].token_ids] == greedy(tiny_gpt2(), [[5, 9]], 6)
