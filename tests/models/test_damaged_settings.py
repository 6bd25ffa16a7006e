"""With one value of a settings file changed or gone, a folder works or is refused in words."""

import json
import random
import shutil

import numpy as np
import pytest

import onnx_ops
from onnx_ops.artifact.manifest import Manifest
from support import FIXTURES
from support.models import tiny
from te_softmax.huggingface import sentences

GONE = object()
VALUES = [None, True, -1, 0, 2**70, 1.5, float("nan"), "", "x", [], [None], {}, {"a": 1}, GONE]
pytestmark = pytest.mark.filterwarnings("ignore")


def places(value):
    for key in list(value) if isinstance(value, dict) else range(len(value))[:1]:
        yield value, key
        if isinstance(value[key], dict | list):
            yield from places(value[key])


def spoiled(path, seed, count):
    """Yields once for each change, and puts the file back afterwards."""
    draw, text = random.Random(seed), path.read_text()
    for _ in range(count):
        content = json.loads(text)
        (owner, key), value = draw.choice(list(places(content))), draw.choice(VALUES)
        owner[key] = value
        if value is GONE:
            del owner[key]
        path.write_text(json.dumps(content))
        yield
    path.write_text(text)


def generate(folder):
    prompts = ["Hi", [{"role": "user", "content": "Hi"}]]
    results = onnx_ops.Generator(folder, device="cpu").generate(prompts, max_new_tokens=2)
    return [token for result in results for token in result.token_ids]


def embed(folder):
    return onnx_ops.Encoder(folder, device="cpu").embed(["a", "bb"], prompt_name="query")


@pytest.mark.parametrize(("name", "use"), [("gemma2", generate), ("embedder", embed)])
def test_the_manifest(name, use, seed, tmp_path):
    folder = shutil.copytree(FIXTURES / "families" / name, tmp_path / name)
    for _ in spoiled(folder / "te_softmax.json", seed, 3):
        try:
            result = use(folder)
        except ValueError as error:
            assert "\n" not in str(error)
        else:
            assert len(result) and np.isfinite(result).all()


SETTINGS = {
    "modules.json": [
        {"path": "", "type": "sentence_transformers.models.Transformer"},
        {"path": "1_Pooling", "type": "sentence_transformers.models.Pooling"},
    ],
    "1_Pooling/config.json": {"pooling_mode": "mean", "include_prompt": True},
    "sentence_bert_config.json": {"max_seq_length": 20, "do_lower_case": False},
    "config_sentence_transformers.json": {"prompts": {"query": "q: "}, "truncate_dim": 4}
    | {"default_prompt_name": "query"},
}


def test_the_files_of_sentence_transformers(seed, tmp_path):
    """What an export takes from them is refused, or gives a manifest that can be read."""
    (tmp_path / "1_Pooling").mkdir()
    for name, content in SETTINGS.items():
        (tmp_path / name).write_text(json.dumps(content))
    model, manifest = tiny("BertModel"), Manifest.read(FIXTURES / "families/embedder")
    for name in SETTINGS:
        for _ in spoiled(tmp_path / name, seed, 3):
            try:
                described, _ = sentences.describe(str(tmp_path), model, None, manifest)
            except (ValueError, OSError) as error:
                assert str(error).startswith("cannot load")
            else:
                described.write(tmp_path)
                assert Manifest.read(tmp_path) == described
