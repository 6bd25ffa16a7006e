"""Windows, packed sequences and sinks give eager's result, with no mask of queries by keys."""

import copy
import itertools

import onnx
import pytest
import torch
import transformers
from torch.nn.attention import flex_attention
from transformers import masking_utils

import te_softmax
from support.models import tiny
from support.paths import Wrapped, export, open_session
from te_softmax import functional
from te_softmax.huggingface import masks

MIXED = {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"], "head_dim": 8}
IDS = dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id", "cls_token_id"), 0)
MODELS = {
    "llama": lambda: tiny("LlamaForCausalLM"),
    "mistral": lambda **changes: tiny("MistralForCausalLM", sliding_window=4, **changes),
    "gemma2": lambda: tiny("Gemma2ForCausalLM", **MIXED, attn_logit_softcapping=2.0),
    "gpt_oss": lambda: tiny(
        "GptOssForCausalLM",
        **MIXED,
        num_local_experts=2,
        num_experts_per_tok=2,
        rope_parameters={"rope_type": "default", "rope_theta": 100.0},
    ),
    "modernbert": lambda: tiny("ModernBertForMaskedLM", local_attention=6, sep_token_id=0, **IDS),
}
WINDOWED_DECODERS = ["mistral", "gemma2", "gpt_oss"]
LENGTHS = [7, 1, 3, 9, 2]  # two rows of 11


def pair(name, device="cpu", **changes):
    te_softmax.register_transformers()
    eager = MODELS[name](**changes).to(device)
    eager.set_attn_implementation("eager")
    ours = copy.deepcopy(eager)
    ours.set_attn_implementation("te_softmax")
    return eager, ours


def assert_close(ours, eager):
    torch.testing.assert_close(ours, eager, atol=1e-4, rtol=1e-4)


def with_gradients(model, logits):
    loss = logits.square().mean()
    return logits, torch.autograd.grad(loss, list(model.parameters()))


@pytest.fixture
def calls(monkeypatch):
    """The operator and window of each call. A mask with a row for each query fails the test."""
    seen, dense = [], masking_utils.sdpa_mask

    def spy(name, operator):
        def call(q, k, v, *others, **options):
            mask = others[0] if name == "attention" else None
            assert options.get("bias") is None and (mask is None or mask.shape[-2] == 1)
            seen.append((name, options["window"]))
            return operator(q, k, v, *others, **options)

        monkeypatch.setattr(functional, name, call)

    def only_for_eager_or_one_query(**keywords):
        assert keywords["config"]._attn_implementation == "eager" or keywords["q_length"] == 1
        return dense(**keywords)

    spy("attention", functional.attention)
    spy("packed_attention", functional.packed_attention)
    monkeypatch.setattr(masking_utils, "sdpa_mask", only_for_eager_or_one_query)
    monkeypatch.setattr(masks.Rule, "additive", lambda *_: pytest.fail("the mask was stored"))
    return seen


@pytest.mark.parametrize("padding", [None, "left", "right", "middle"])
@pytest.mark.parametrize("name", [*WINDOWED_DECODERS, "modernbert"])
def test_windows(name, padding, calls, device):
    tokens = torch.randint(1, 99, (2, 11), device=device)
    real = torch.ones_like(tokens)
    real[0, {None: [], "left": [0, 1, 2], "right": [9, 10], "middle": [4, 6]}[padding]] = 0
    mask = real if padding else None
    eager, ours = (
        with_gradients(model, model(tokens, attention_mask=mask).logits[real == 1])
        for model in pair(name, device)
    )
    assert_close(ours, eager)
    assert ("attention", (3, 3) if name == "modernbert" else (3, 0)) in calls


@pytest.mark.parametrize("cache", ["sliding", "whole", "static"])
@pytest.mark.parametrize("name", ["llama", "mistral", "gpt_oss"])
@torch.no_grad()
def test_chunks_and_steps_from_a_cache(name, cache, calls, device):
    tokens = torch.randint(99, (2, 14), device=device)
    real = (torch.arange(14) >= torch.tensor([[1], [0]])).long().to(device)
    eager, ours = pair(name, device)
    past = transformers.DynamicCache(config=ours.config if cache == "sliding" else None)
    if cache == "static":
        past = transformers.StaticCache(ours.config, max_cache_len=20)
    logits = [
        ours(tokens[:, begin:end], attention_mask=real[:, :end], past_key_values=past).logits
        for begin, end in itertools.pairwise([0, 1, 3, 6, 7, 12, 13, 14])
    ]
    wanted = eager(tokens, attention_mask=real).logits
    assert_close(torch.cat(logits, 1)[real == 1], wanted[real == 1])
    assert len(calls) == 2 * len(logits)


def packed(device="cpu", lengths=LENGTHS, rows=2):
    """The tokens, their positions and their offsets."""
    positions = torch.cat([torch.arange(length) for length in lengths]).view(rows, -1).to(device)
    ends = torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32, device=device)
    tokens = torch.randint_like(positions, 1, 99)
    return tokens, positions, {"cu_seq_lens_q": ends, "cu_seq_lens_k": ends}


def one_by_one(model, tokens, lengths=LENGTHS):
    logits = [model(part[None]).logits[0] for part in tokens.flatten().split(lengths)]
    return torch.cat(logits).view(*tokens.shape, -1)


@pytest.mark.parametrize(
    ("name", "told_by"),
    [
        *itertools.product(["llama", "mistral", "gemma2"], ["positions", "both"]),
        *itertools.product(["llama", *WINDOWED_DECODERS], ["both, cached"]),
        ("llama", "offsets"),
        ("modernbert", "both"),
    ],
)
def test_packed_sequences(name, told_by, calls, device):
    """Rotary positions are relative, so offsets alone are enough. A cache hides the positions."""
    (tokens, positions, offsets), (eager, ours) = packed(device), pair(name, device)
    keywords = {} if told_by == "positions" else offsets
    keywords["position_ids"] = None if told_by == "offsets" else positions
    logits = ours(tokens, use_cache="cached" in told_by, **keywords).logits
    assert_close(with_gradients(ours, logits), with_gradients(eager, one_by_one(eager, tokens)))
    assert [operator for operator, _ in calls] == ["packed_attention"] * 2


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize(("name", "offsets"), [("gemma2", False), ("gpt_oss", True)])
def test_training_on_a_flattened_batch_with_checkpoints(name, offsets, reentrant, calls):
    """In transformers 5.17, gpt-oss does not show its positions to its mask."""
    collate = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=offsets)
    batch = collate([{"input_ids": torch.randint(99, (n,)).tolist()} for n in LENGTHS])
    eager, ours = pair(name)
    ours.train().gradient_checkpointing_enable({"use_reentrant": reentrant})
    ours(**batch, use_cache=False).loss.backward()
    logits = one_by_one(eager, batch["input_ids"])
    torch.nn.functional.cross_entropy(logits[0, :-1], batch["labels"][0, 1:]).backward()
    assert_close(*([weight.grad for weight in model.parameters()] for model in (ours, eager)))
    assert all(weight.grad.any() for weight in ours.parameters())
    assert {operator for operator, _ in calls} == {"packed_attention"}


@pytest.mark.gpu
@pytest.mark.parametrize("told_by", ["positions", "offsets"])
def test_no_layer_waits_for_the_gpu(told_by):
    (tokens, positions, offsets), (eager, ours) = packed("cuda"), pair("gemma2", "cuda")
    keywords = offsets if told_by == "offsets" else {}
    layers = ours.model.layers
    layers[0].register_forward_pre_hook(lambda *_: torch.cuda.set_sync_debug_mode("error"))
    layers[-1].register_forward_hook(lambda *_: torch.cuda.set_sync_debug_mode("default"))
    try:
        logits = ours(tokens, position_ids=positions, use_cache=False, **keywords).logits
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_close(logits, one_by_one(eager, tokens))


@pytest.mark.parametrize("axes", [2, 4])
def test_offsets_beside_a_mask(axes):
    (tokens, positions, offsets), (eager, ours) = packed(), pair("llama")
    mask = torch.ones_like(tokens) if axes == 2 else torch.full((2, 1, 11, 11), -1e9).triu(1)
    logits = ours(tokens, attention_mask=mask, position_ids=positions, **offsets).logits
    assert_close(logits, one_by_one(eager, tokens))


def test_packed_sequences_cannot_continue_from_a_cache():
    (tokens, positions, offsets), (_, ours) = packed(rows=1), pair("llama")
    past = ours(tokens[:, :3]).past_key_values
    with pytest.raises(ValueError, match="cu_seq_lens_k ends at 22, but attention has 25 keys"):
        ours(tokens, position_ids=positions, past_key_values=past, **offsets)


SCATTERED = torch.tensor([[0, 1] * 5 + [0]] * 2)


@pytest.mark.parametrize("is_packed", [False, True])
@pytest.mark.parametrize(
    ("kind", "overlay"),
    [
        ("causal", dict),
        ("sliding_window_causal", dict),
        ("chunked_causal", dict),
        ("bidirectional_sliding_window", dict),
        ("causal", lambda: {"or_mask_function": lambda batch, head, query, key: key == 5}),
        ("sliding_window_causal", lambda: {"block_sequence_ids": SCATTERED - 1}),
        (
            "bidirectional",
            lambda: {"and_mask_function": masking_utils.packed_sequence_mask_function(SCATTERED)},
        ),
    ],
)
def test_every_kind_of_mask_means_what_it_does_to_eager(kind, overlay, is_packed):
    """Both to our attention and to code that reads the mask."""
    te_softmax.register_transformers()
    create, q = getattr(masking_utils, f"create_{kind}_mask"), torch.randn(2, 1, 11, 8)
    positions = packed()[1] if is_packed else None
    eager, ours = (
        create(config, q[:, 0], None, None, position_ids=positions, **overlay())
        for config in (
            transformers.MistralConfig(
                sliding_window=4, attention_chunk_size=3, attn_implementation=name
            )
            for name in ("eager", "te_softmax")
        )
    )
    out, _ = transformers.AttentionInterface()["te_softmax"](torch.nn.Module(), q, q, q, ours)
    assert_close(out.transpose(1, 2), (q @ q.mT / 8**0.5 + eager).softmax(-1) @ q)
    assert torch.equal(ours, eager)


@pytest.mark.parametrize("told_by", ["padding", "positions", "offsets"])
def test_compile(told_by):
    """The positions alone give a dense mask, since a graph cannot ask how many sequences it has."""
    torch.compiler.reset()
    (tokens, positions, offsets), (eager, ours) = packed(), pair("gemma2")
    graphs = []

    def backend(graph, _):
        graph.graph.eliminate_dead_code()
        graphs.append(graph.graph)
        return graph

    ours.compile(backend=backend, fullgraph=True)
    if told_by == "padding":
        keywords = {"attention_mask": torch.arange(11) < torch.tensor([[9], [11]])}
        wanted = eager(tokens, **keywords).logits
    else:
        keywords = {"position_ids": positions} | (offsets if told_by == "offsets" else {})
        wanted = one_by_one(eager, tokens)
    assert_close(ours(tokens, use_cache=False, **keywords).logits, wanted)
    (graph,) = graphs
    values = [node.meta.get("example_value") for node in graph.nodes]
    is_dense = any(getattr(value, "shape", ())[-2:] == (11, 11) for value in values)
    assert is_dense == (told_by == "positions")


@pytest.mark.parametrize(
    ("told_by", "dynamo"),
    [("attention_mask", False), ("cu_seq_lens_q", False), ("position_ids", True)],
)
def test_export(told_by, dynamo):
    """Under the older exporter, transformers itself cannot look for packing in the positions."""
    eager, ours = pair("mistral", num_hidden_layers=1)

    def inputs(lengths, rows):
        tokens, positions, offsets = packed(lengths=lengths, rows=rows)
        others = {"attention_mask": (positions != 2).long(), "position_ids": positions} | offsets
        return tokens, others[told_by]

    def logits(tokens, other):
        return ours(tokens, use_cache=told_by == "cu_seq_lens_q", **{told_by: other}).logits

    module, axes = Wrapped(logits), {0: "batch", 1: "length"}
    module.model, dynamic = ours, [axes, {0: "offsets"} if told_by == "cu_seq_lens_q" else axes]
    file = export(module, inputs([5, 2, 3], 2), fused=True, dynamo=dynamo, dynamic=dynamic)
    (node,) = [n for n in onnx.load_from_string(file).graph.node if n.domain == "te_softmax"]
    assert [a.i for a in node.attribute if a.name == "window_left"] == [3]
    tokens, other = inputs(lengths := [9, 1, 1, 7, 6, 3], 3)
    if told_by == "attention_mask":
        assert node.op_type == "MaskedAttention"
        wanted = eager(tokens, attention_mask=other).logits
    else:
        assert node.op_type == "PackedAttention"
        wanted = one_by_one(eager, tokens, lengths)
    for library in (True, False):
        session = open_session(file, "cpu", library=library)
        (out,) = session.run(None, {"x0": tokens.numpy(), "x1": other.numpy()})
        assert_close(torch.from_numpy(out), wanted)


def test_flex_attention_still_takes_the_wrapped_mask_functions():
    te_softmax.register_transformers()
    function = masking_utils.sliding_window_causal_mask_function(4)
    assert torch.equal(
        flex_attention.create_mask(function, 1, 1, 9, 9, device="cpu")[0, 0],
        torch.ones(9, 9, dtype=torch.bool).tril().triu(-3),
    )
