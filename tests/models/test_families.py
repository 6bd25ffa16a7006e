"""Each model type's folder gives eager's results, or the export refuses it.

The tests run the named families. Run as a program, this proves every text model type of the
installed transformers in the same way, and writes docs/model-types.md.
"""

import multiprocessing
import re
import sys
import tempfile
import textwrap
import warnings
from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

sys.path.insert(0, str(Path(__file__).parents[1]))

import onnx_ops
import te_softmax
from support import ROOT, model_types
from support.families import DECODERS, ENCODERS, LONGROPE, family

PAGE = ROOT / "docs/model-types.md"
PROMPTS = [[5, 9, 100], list(range(10, 50)), [77]]


@torch.no_grad()
def assert_generates_as(model, generator, prompts=PROMPTS, count=6):
    """Every step's log-probabilities, against one eager pass over the tokens so far."""
    results = generator.generate(prompts, max_new_tokens=count, logprobs=3, repetition_penalty=1)
    for prompt, result in zip(prompts, results, strict=True):
        for step, found in enumerate(result.logprobs):
            ids = torch.tensor([prompt + result.token_ids[:step]])
            logits = model(ids, attention_mask=torch.ones_like(ids), use_cache=False).logits
            wanted = logits[0, -1].log_softmax(-1)
            assert list(found.values()) == pytest.approx(wanted[list(found)].tolist(), abs=1e-3)
            assert found[result.token_ids[step]] > wanted.max() - 1e-3


def prove(model, folder, device="cpu"):
    te_softmax.export_pretrained(model, folder)
    report = te_softmax.verify_pretrained(folder, model, device=device, max_length=70)
    assert report, str(report)
    assert {row.path for row in report.rows} == {"standard", "fused"}
    return any(row.case == "generation" for row in report.rows)


@pytest.mark.parametrize("name", DECODERS + ENCODERS)
def test_matches_eager_with_and_without_the_library(name, device, tmp_path):
    assert prove(family(name), tmp_path, device) == (name in DECODERS)


@pytest.mark.gpu
@pytest.mark.parametrize("name", DECODERS + ENCODERS)
@pytest.mark.parametrize("half", ["float16", "bfloat16"])
def test_half_precision(name, half, tmp_path):
    te_softmax.export_pretrained(family(name), tmp_path, dtype=half, verify=True)


def listed():
    """The page's decoders, and its encoders."""
    return [set(re.findall(r"`([\w-]+)`", part)) for part in PAGE.read_text().split("\n## ")[1:3]]


def small(name):
    config = model_types.configuration(name)
    return family(name) if name in DECODERS + ENCODERS else model_types.build(config, "eager")


@pytest.mark.gpu
@pytest.mark.extended
@pytest.mark.parametrize("name", sorted(set.union(*listed()) - {*DECODERS, *ENCODERS}))
def test_the_other_listed_types_in_float16(name, tmp_path):
    if f"transformers {transformers.__version__} " not in " ".join(PAGE.read_text().split()):
        pytest.skip("the page lists the types of another transformers")
    folder = te_softmax.export_pretrained(model := small(name), tmp_path, dtype="float16")
    report = te_softmax.verify_pretrained(folder, model, device="cuda", max_length=70)
    assert report, str(report)


def test_the_page_lists_what_was_proved():
    decoders, encoders = listed()
    assert len(decoders) >= 45 and {name.split()[0] for name in DECODERS} <= decoders
    assert len(encoders) >= 15 and set(ENCODERS) <= encoders


def test_the_manifest_has_each_layers_window(tmp_path):
    folder = te_softmax.export_pretrained(family("gemma2", sliding_window=4096), tmp_path)
    caches = onnx_ops.Generator(folder, device="cpu").manifest.caches
    assert [(c.kv_heads, c.key_size, c.window) for c in caches] == [(2, 16, 4095), (2, 16, None)]


def test_a_window_longer_than_the_proofs_prompts(tmp_path):
    model = family("gemma3_text", sliding_window=45)
    generator = onnx_ops.Generator(te_softmax.export_pretrained(model, tmp_path), device="cpu")
    assert_generates_as(model, generator, [list(range(5, 105)), list(range(42))])


def test_longrope_changes_every_key_past_its_short_context(device, tmp_path):
    model = family("phi3 longrope")
    folder, short = te_softmax.export_pretrained(model, tmp_path), LONGROPE["original"]
    prompts = [list(range(5, 5 + length)) for length in (3, short - 3, short, short + 1, 100)]
    for options in ({}, {"prompt_chunk": 7}, {"fused": False}):
        generator = onnx_ops.Generator(folder, device=device, **options)
        assert_generates_as(model, generator, prompts)
        assert_generates_as(model, generator, prompts[1:2])  # its short pages, and no long ones
    batch = generator.new_batch(1, 200)
    batch.start([prompts[2]])
    with pytest.raises(ValueError, match=f"past {short} tokens.*start the batch again"):
        batch.step([7])
    wanted = model(torch.tensor([prompts[3]])).logits[:, -1].detach()
    np.testing.assert_allclose(batch.start([prompts[3]]), wanted, atol=1e-3)


def test_alibi_takes_padding_only_on_the_left(tmp_path):
    generator = onnx_ops.Generator(te_softmax.export_pretrained(family("bloom"), tmp_path))
    with pytest.raises(ValueError, match="padding must be on the left"):
        generator.new_batch(1, 9).reset(np.array([[True, False, True]]))


@pytest.mark.parametrize(
    ("head", "mask", "place"),
    [("", [1, 0, 1], "at the ends"), ("ForSequenceClassification", [0, 1, 1], "on the right")],
)
def test_a_window_limits_where_an_encoders_padding_may_be(head, mask, place, device, tmp_path):
    model = getattr(transformers, f"AutoModel{head}").from_config(family("modernbert").config)
    folder = te_softmax.export_pretrained(model, tmp_path)
    session = onnx_ops.session(folder / "model.onnx", device=device)
    session.run(None, {"input_ids": [[7, 8, 9]], "attention_mask": [[1, 1, 0]]})
    with pytest.raises(Exception, match=f"padding must be {place}"):
        session.run(None, {"input_ids": [[7, 8, 9]], "attention_mask": [mask]})


@pytest.mark.parametrize("head", ["", "ForSequenceClassification"])
def test_a_decoder_as_an_encoder(head, device, tmp_path):
    config = family("qwen3", pad_token_id=0).config
    assert not prove(
        getattr(transformers, f"AutoModel{head}").from_config(config), tmp_path, device
    )


class Smoothing(torch.nn.Module):
    def forward(self, x):
        return x + 0.05 * x.cumsum(1)


@pytest.mark.parametrize(
    ("name", "layer", "reason"),
    [
        ("qwen3", "model.layers.1.mlp", "depends on other tokens.*a convolution"),
        ("electra", "electra.encoder.layer.1.intermediate.intermediate_act_fn", "mix tokens"),
    ],
)
def test_mixing_tokens_outside_attention_is_refused(name, layer, reason, tmp_path):
    model = family(name)
    *path, last = layer.split(".")
    setattr(model.get_submodule(".".join(path)), last, Smoothing())
    with pytest.raises(ValueError, match=f"{name}.*{reason}.*te_softmax.export"):
        te_softmax.export_pretrained(model, tmp_path / "out")
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("name", "changes", "reason"),
    [
        ("lfm2", {"layer_types": ["conv", "full_attention"]}, "hybrid.*'conv'"),
        ("gpt_neo", {"attention_types": [[["global", "local"], 1]]}, "attention code of its own"),
        ("falcon", {"alibi": True}, "ALiBi bias to bfloat16"),
        ("qwen3_moe", {}, "experts"),
        ("xmod", {}, "tokens in one row"),
    ],
)
def test_refusals_give_the_reason(name, changes, reason, tmp_path):
    with pytest.raises(ValueError, match=f"'{name}' model.*{reason}"):
        te_softmax.export_pretrained(family(name, **changes), tmp_path)


class Logits(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, input_ids):
        return self.model(input_ids, use_cache=False).logits


def test_experts_export_without_a_cache(tmp_path):
    te_softmax.register_transformers()
    eager, path = family("mixtral", num_hidden_layers=1), tmp_path / "model.onnx"
    model = model_types.build(eager.config, "te_softmax")
    model.set_experts_implementation("batched_mm")
    axes = ({0: "batch", 1: "tokens"},)
    te_softmax.export(Logits(model).eval(), (torch.randint(99, (2, 5)),), path, dynamic_shapes=axes)
    examples = [(torch.randint(99, shape),) for shape in ((1, 1), (3, 17))]
    report = te_softmax.verify(Logits(eager), path, examples)
    assert report and report.fused_nodes == 1, str(report)


@pytest.mark.download
@pytest.mark.extended
@pytest.mark.parametrize(
    "name", ["EleutherAI/pythia-70m", "answerdotai/ModernBERT-base", "FacebookAI/xlm-roberta-base"]
)
def test_real_checkpoints(name, tmp_path):
    folder = te_softmax.export_pretrained(name, tmp_path)
    report = te_softmax.verify_pretrained(folder, device="cpu", max_length=200)
    assert report, str(report)


def outcome(name):
    """The heading that a model type goes under. A folder that is wrong raises."""
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    try:
        model_types.check_size(model_types.configuration(name))
        model_types.outputs(model := small(name), None)
    except Exception:
        return None  # it does not run in transformers when it is made small
    with tempfile.TemporaryDirectory() as folder:
        try:
            return "Decoders" if prove(model, folder) else "Encoders"
        except ValueError as refusal:
            if not str(refusal).startswith("cannot export"):
                raise
            reason = str(refusal).partition(": ")[2]
            return re.split(r"[.:(]|, and |, which |, as |, with |, so ", reason)[0].strip()


def write_page():
    names, found = sorted(model_types.LOADERS), defaultdict(list)
    with multiprocessing.get_context("spawn").Pool() as pool:
        for name, heading in zip(names, pool.imap(outcome, names), strict=True):
            print(f"{name}: {heading}", flush=True)
            found[heading].append(f"`{name}`")
    untried, parts = found.pop(None), ["# Model types"]
    parts.append(
        "Look up whether [`export_pretrained`](models.md) takes the `model_type` in a checkpoint's "
        f"`config.json`. This page is written by `tests/models/test_families.py`, which tries each "
        f"text model type of transformers {transformers.__version__} as a tiny model with random "
        "weights. Those under Decoders and Encoders match eager transformers on the CPU, with and "
        "without our library. A checkpoint's own settings may change the outcome, and a type that "
        "is not here may well export."
    )
    for heading in ("Decoders", "Encoders"):
        parts += [f"## {heading}", f"{len(found[heading])} types: {', '.join(found.pop(heading))}"]
    parts.append("## Refused")
    for reason, refused in sorted(found.items(), key=lambda item: -len(item[1])):
        parts.append(f"**{reason[0].upper()}{reason[1:]}:** {', '.join(refused)}")
    parts += ["## Not tried", f"These do not run as a tiny text model: {', '.join(untried)}"]
    wrapped = (textwrap.fill(part, 110, break_on_hyphens=False) for part in parts)
    PAGE.write_text("\n\n".join(wrapped) + "\n")


if __name__ == "__main__":
    write_page()
