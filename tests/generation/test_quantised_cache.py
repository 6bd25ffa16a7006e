"""`cache_dtype="int8"`, against transformers with its keys and values rounded."""

import json

import numpy as np
import pytest
import torch
import transformers

import onnx_ops
import te_softmax
from onnx_ops.artifact.manifest import Manifest
from support import reference
from support.families import family
from support.models import tiny, tiny_gpt2

MODELS = {"gpt2": tiny_gpt2, "gemma2": lambda: family("gemma2")}


class Rounding(transformers.DynamicCache):
    def update(self, keys, values, *args, **kwargs):
        rounded = (torch.mul(*reference.in_8_bits(rows)) for rows in (keys, values))
        return super().update(*rounded, *args, **kwargs)


@pytest.fixture(scope="module", params=MODELS)
def pair(request, tmp_path_factory):
    model, folder = MODELS[request.param](), tmp_path_factory.mktemp("int8")
    return model, te_softmax.export_pretrained(model, folder, cache_dtype="int8", verify=True)


def logits_after(generator, prompt):
    seen = []
    generator.generate(
        [prompt], max_new_tokens=1, logits_processor=lambda _, x: seen.append(x) or x
    )
    return torch.from_numpy(np.stack(seen))[0]


@torch.no_grad()
@pytest.mark.parametrize("fused", [True, False])
def test_has_the_logits_of_a_rounded_cache(pair, fused, device):
    model, folder = pair
    generator, ids = onnx_ops.Generator(folder, device=device, fused=fused), torch.arange(5, 40)
    wanted = model(ids[None], past_key_values=Rounding()).logits[0, -1]
    effect = (model(ids[None]).logits[0, -1] - wanted).abs().max()
    for _ in range(2):  # the second reuses two pages
        assert (logits_after(generator, ids.tolist()) - wanted).abs().max() < 0.1 * effect


def test_growing_and_evicting_keep_the_scales(pair, device, monkeypatch):
    monkeypatch.setattr("onnx_ops.generation.loading._FIRST_TOKENS", 16)
    prompts = [list(range(5 + n, 30 + 4 * n)) for n in range(5)]
    alone = onnx_ops.Generator(pair[1], device=device, max_batch=1, reuse_prefixes=False)
    wanted = [result.token_ids for result in alone.generate(prompts, max_new_tokens=12)]
    for size in (None, 96 if device == "cpu" else 192):
        together = onnx_ops.Generator(pair[1], device=device, cache_tokens=size)
        assert [r.token_ids for r in together.generate(prompts, max_new_tokens=12)] == wanted


def test_a_page_takes_a_byte_for_each_element_and_four_for_each_row(pair):
    generator = onnx_ops.Generator(pair[1], device="cpu")
    rows = generator.manifest.cache_shapes("past").values()
    wanted = sum(16 * heads * (size + 4) for heads, size in rows)
    assert sum(generator._loader.paged(None, True)[0].page_bytes.values()) == wanted


def test_the_folder_says_so_and_verifies(pair, device):
    model, folder = pair
    assert json.loads((folder / "te_softmax.json").read_text())["format_version"] == 2
    report = te_softmax.verify_pretrained(folder, model, device=device, max_length=40)
    assert report and 0 < report.quality.divergence < 0.01, str(report)


def test_with_quantised_weights_in_float16(checkpoint, device, run, tmp_path):
    options = "--weights", "int8", "--cache-dtype", "int8", "--dtype", "fp16"
    run("export", checkpoint, tmp_path / "out", *options, "--no-verify")
    assert Manifest.read(tmp_path / "out").cache_dtype == "int8"
    run("verify", tmp_path / "out", "--device", device, "--max-length", 20)
    prompt = "--prompt", "a", "--device", device
    assert run("generate", checkpoint, *options, *prompt).out == (
        run("generate", tmp_path / "out", *prompt).out
    )


def test_refusals(pair, tmp_path):
    with pytest.raises(ValueError, match="cache_dtype is 'fp8'; expected 'int8' or None"):
        te_softmax.export_pretrained(pair[0], tmp_path, cache_dtype="fp8")
    with pytest.raises(ValueError, match="a model for features has no cache"):
        te_softmax.export_pretrained(tiny("BertModel"), tmp_path, cache_dtype="int8")


@pytest.mark.filterwarnings("ignore:quantising has ruined")
def test_verify_does_not_take_the_rounding_for_a_fault(tmp_path):
    """One large element of each key takes the others' precision, and no query reads it."""
    model, ids = tiny_gpt2(n_layer=1, initializer_range=0.3), torch.arange(5, 30)[None]
    projection = model.transformer.h[0].attn.c_attn
    projection.weight.data[:, 0] = projection.bias.data[0] = 0
    projection.bias.data[model.config.n_embd] = 2000
    plain, rounded = (model(ids, past_key_values=cache).logits for cache in (None, Rounding()))
    assert (plain - rounded).abs().max() > plain.abs().max() / 8
    te_softmax.export_pretrained(model, tmp_path, cache_dtype="int8", verify=True)
