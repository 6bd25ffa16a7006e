import os
import re
import subprocess
import sys

import pytest

import onnx_ops
from models import CHAT_TEMPLATE, byte_tokenizer, tiny_gpt2
from te_softmax.cli import main


@pytest.fixture
def checkpoint(tmp_path, monkeypatch):
    monkeypatch.setenv("TE_SOFTMAX_CACHE", str(tmp_path / "cache"))
    for part in (tiny_gpt2(), byte_tokenizer()):
        part.save_pretrained(tmp_path / "checkpoint")
    return tmp_path / "checkpoint"


@pytest.fixture
def run(capsys):
    def run(*arguments, status=0):
        capsys.readouterr()
        assert main([str(argument) for argument in arguments]) == status
        return capsys.readouterr()

    return run


def test_generate_exports_once_and_reports(checkpoint, run, device):
    command = [
        "generate",
        checkpoint,
        "--prompt",
        "Hello there",
        "--prompt",
        "Hi",
        "--max-new-tokens",
        9,
        "--device",
        device,
    ]
    first, second = run(*command), run(*command)
    assert "Exporting" in first.err and "Exporting" not in second.err
    (folder,) = (checkpoint.parent / "cache").iterdir()
    a, b = onnx_ops.Generator(folder, device=device).generate(
        ["Hello there", "Hi"], max_new_tokens=9
    )
    assert first.out == second.out == f"Hello there{a.text}\n\nHi{b.text}\n"
    assert re.search(
        rf"18 tokens in .* tokens/s.*\nprovider: {device.upper()}Exec.*\nkernels:  "
        rf"{device}_attention",
        second.err,
    )

    os.utime(checkpoint / "model.safetensors", (0, 0))
    assert "Exporting" in run(*command).err


def test_export_then_sample(checkpoint, run, tmp_path):
    run("export", checkpoint, tmp_path / "out", "--dtype", "fp16")
    command = [
        "generate",
        tmp_path / "out",
        "--prompt",
        "a",
        "--top-k",
        50,
        "--top-p",
        0.99,
        "--seed",
    ]
    assert run(*command, 1).out == run(*command, 1, "--temperature", 1).out != run(*command, 2).out
    assert "standard ONNX operators only" in run(*command, 1, "--no-fused").err
    assert "exported as float16" in run(*command, 1, "--dtype", "fp32", status=1).err


def test_chat(checkpoint, run, tmp_path):
    command = ["generate", checkpoint, "--prompt", "Hi", "--device", "cpu"]
    assert "no chat template" in run(*command, "--chat", status=1).err
    (checkpoint / "chat_template.jinja").write_text(CHAT_TEMPLATE)
    run("export", checkpoint, tmp_path / "out")
    messages = [{"role": "system", "content": "Rhyme"}, {"role": "user", "content": "Hi"}]
    both, alone = onnx_ops.Generator(tmp_path / "out", device="cpu").generate(
        [messages, messages[1:]]
    )
    assert run(*command, "--system", "Rhyme").out == both.text + "\n"
    assert run(*command, "--chat").out == alone.text + "\n"


def test_serving_needs_no_torch(checkpoint, run, tmp_path, device):
    run("export", checkpoint, tmp_path / "out")
    arguments = ["generate", str(tmp_path / "out"), "--prompt", "a", "--device", device]
    script = "import runpy, sys; sys.modules.update(torch=None, transformers=None); "
    script += "runpy.run_module('onnx_ops')"
    result = subprocess.run([sys.executable, "-c", script, *arguments], capture_output=True)
    assert result.returncode == 0, result.stderr.decode()
    assert result.stdout.decode() == run(*arguments).out


def test_errors_are_one_line(checkpoint, run, tmp_path):
    for arguments, message in [
        ([checkpoint, "--device", "cuda:99"], "cannot run on cuda:99"),
        ([tmp_path / "missing"], "is not a folder"),
    ]:
        printed = run("generate", *arguments, "--prompt", "a", status=1)
        assert re.fullmatch(f"te-softmax: error: .*{message}.*\n", printed.err) and not printed.out
    assert not (tmp_path / "cache").exists()


def test_checkpoint_without_a_tokenizer(run, tmp_path):
    tiny_gpt2().save_pretrained(tmp_path / "bare")
    run("export", tmp_path / "bare", tmp_path / "out")
    assert "has no tokenizer" in run("generate", tmp_path / "out", "--prompt", "a", status=1).err


def test_info(run):
    out = run("info").out
    assert onnx_ops.library_path() in out
    for name in ("torch", "onnxruntime", "providers", "GPU", "default device"):
        assert re.search(rf"^{name} +\S", out, re.MULTILINE)
