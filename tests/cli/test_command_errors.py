"""Whatever is wrong, the command says it in one short line and changes nothing."""

import argparse
import json
import os
import shutil
import subprocess
import sys

import onnx
import pytest
import transformers

from onnx_ops.cli.generate import read_prompts
from support.models import tiny_gpt2


@pytest.fixture
def refused(run):
    def refused(*arguments):
        printed = run(*arguments, "--json", status=1)
        answer = json.loads(printed.out)
        assert answer["ok"] is False and printed.err.endswith(f"error: {answer['error']}\n")
        assert "\n" not in answer["error"] and len(answer["error"]) < 500
        assert "Traceback" not in printed.err and "TRACEBACK" not in printed.err
        return answer["error"]

    return refused


@pytest.fixture
def copy(exported, tmp_path):
    return shutil.copytree(exported, tmp_path / "copy")


def change_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_missing_and_unsupported_models(checkpoint, refused, tmp_path):
    (tmp_path / "empty").mkdir()
    transformers.T5Config().save_pretrained(tmp_path / "t5")
    (tmp_path / "future").mkdir()
    (tmp_path / "future/config.json").write_text('{"model_type": "not-invented-yet"}')
    for model, message in {
        tmp_path / "missing": "is not a folder",
        checkpoint / "config.json": "is not a folder",
        tmp_path / "empty": "has no config.json",
        tmp_path / "t5": "cannot export a 't5' model",
        tmp_path / "future": "not-invented-yet",
        "not/a/name": "cannot load not/a/name",
    }.items():
        assert message in refused("generate", model, "--prompt", "a")
        assert message in refused("export", model, tmp_path / "new" / "out")
    assert "cannot run on cuda:99" in refused(
        "generate", checkpoint, "--prompt", "a", "--device", "cuda:99"
    )
    assert "is a file" in refused("export", checkpoint, checkpoint / "config.json" / "out")
    assert "does not exist" in refused("verify", tmp_path / "missing")
    assert not (tmp_path / "cache").exists() and not (tmp_path / "new").exists()


@pytest.mark.parametrize("kept", [0, 0.5])
@pytest.mark.parametrize("name", ["config.json", "model.safetensors", "tokenizer.json"])
def test_checkpoint_cut_short(name, kept, checkpoint, refused, tmp_path):
    os.truncate(checkpoint / name, int(kept * (checkpoint / name).stat().st_size))
    assert "cannot load" in refused("export", checkpoint, tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("kept", [None, 0, 0.5])
@pytest.mark.parametrize("name", ["model.onnx", "weights", "te_softmax.json", "tokenizer.json"])
def test_exported_file_missing_or_cut_short(name, kept, copy, refused, device):
    path = copy / "model.onnx"
    onnx.save(onnx.load(path), path, save_as_external_data=True, location="weights")
    if kept is None:
        (copy / name).unlink()
    else:
        os.truncate(copy / name, int(kept * (copy / name).stat().st_size))
    assert name in refused("generate", copy, "--prompt", "a", "--device", device)
    if name in ("model.onnx", "weights"):
        assert name in refused("fuse", path, copy / "fused.onnx")


def test_folder_from_a_newer_version(copy, refused):
    change_json(copy / "te_softmax.json", format_version=3, layers=None)
    for command in (("generate", copy, "--prompt", "a"), ("verify", copy)):
        assert "format version 3 and this te-softmax reads 1 and 2; upgrade" in refused(*command)


@pytest.mark.parametrize(
    "change", [{"layers": 3, "caches": []}, {"dtype": "float16"}, {"vocab_size": 300}]
)
def test_manifest_of_another_model(change, copy, refused):
    change_json(copy / "te_softmax.json", **change)
    assert "does not describe" in refused("generate", copy, "--prompt", "a")


def test_bad_prompts(exported, refused, tmp_path):
    assert "prompt 1 is empty" in refused("generate", exported, "--prompt", "a", "")
    assert "the 500 tokens of prompt 1" in refused("generate", exported, "--prompt", "a", "b" * 500)
    command = ["generate", exported, "--prompts-file", file := tmp_path / "prompts"]
    assert refused(*command) == f"{file}: No such file or directory"
    file.write_bytes(b"\xef\xbb\xbf\r\n \n")
    assert "no prompts" in refused(*command)
    for data in (b"a\ncaf\xe9\n", b"\xef\xbb\xbfa\nb\n\xe9\n", "a\nb".encode("utf-16")[:-1]):
        file.write_bytes(data)
        assert refused(*command) == f"{file} cannot be read as text; save it as UTF-8"


@pytest.mark.parametrize("mark", ["", "\ufeff"], ids=["plain", "marked"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_prompts_in_any_unicode_encoding_are_not_refused(encoding, mark, tmp_path):
    (file := tmp_path / "prompts").write_bytes(f"{mark}café\r\n你好\n".encode(encoding))
    assert read_prompts(argparse.Namespace(prompts_file=str(file))) == ["café", "你好"]


def test_a_model_that_overflows_does_not_pass_the_check(refused, tmp_path):
    model = tiny_gpt2()
    model.transformer.wte.weight.data *= 3e5
    model.save_pretrained(tmp_path)
    assert "not finite" in refused("export", tmp_path, tmp_path / "out", "--dtype", "fp16")


def test_output_that_cannot_be_written():
    with open("/dev/full", "w") as full:
        command = [sys.executable, "-m", "onnx_ops", "info", "--json"]
        result = subprocess.run(command, stdout=full, stderr=subprocess.PIPE, text=True)
    assert result.returncode == 1 and result.stderr.endswith("No space left on device\n")
    assert "Traceback" not in result.stderr


def test_checkpoint_without_a_tokenizer(run, refused, tmp_path):
    tiny_gpt2().save_pretrained(tmp_path / "bare")
    run("export", tmp_path / "bare", tmp_path / "out")
    assert "has no tokenizer" in refused("generate", tmp_path / "out", "--prompt", "a")


def test_a_repositorys_code_runs_only_when_asked(checkpoint, run, refused, tmp_path, monkeypatch):
    modules = str(tmp_path / "modules")
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", modules)
    monkeypatch.syspath_prepend(modules)
    monkeypatch.setattr("builtins.input", lambda *_: "y")  # transformers would ask
    ran = tmp_path / "ran"
    (checkpoint / "own.py").write_text(
        f"from transformers import GPT2Config\nopen({str(ran)!r}, 'w').close()\n"
        "class Config(GPT2Config):\n    pass\n"
    )
    change_json(checkpoint / "config.json", auto_map={"AutoConfig": "own.Config"})
    run("export", checkpoint, tmp_path / "out")
    run("verify", tmp_path / "out", "--max-length", 8)
    change_json(checkpoint / "config.json", model_type="own")
    for command in (
        ("export", checkpoint, tmp_path / "out"),
        ("generate", checkpoint, "--prompt", "a"),
        ("verify", tmp_path / "out"),
    ):
        assert "pass --trust-remote-code" in refused(*command)
    assert not ran.exists()
    refused("export", checkpoint, tmp_path / "out", "--trust-remote-code")  # for its type
    assert ran.exists()


def test_a_prompt_past_the_limit_is_refused_before_the_model_is_read(exported, refused, tmp_path):
    folder = shutil.copytree(exported, tmp_path / "folder")
    (folder / "model.onnx").write_bytes(b"")
    assert "over 1,000,000 characters" in refused("generate", folder, "--prompt", "a" * 1_000_001)
