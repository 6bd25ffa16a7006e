"""The exports that `generate` keeps."""

import json
import os
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import te_softmax
from onnx_ops.artifact import cache
from onnx_ops.graph import files
from support.models import tiny_gpt2


@pytest.fixture
def generate(checkpoint, run):
    return lambda: run("generate", checkpoint, "--prompt", "a", "--max-new-tokens", 6)


def test_one_entry_follows_the_checkpoint(checkpoint, generate, run, tmp_path):
    first = generate().out
    (checkpoint / "train.log").write_text("step 1\n")
    assert "Exporting" not in generate().err
    tiny_gpt2(n_layer=1).save_pretrained(checkpoint)
    run("export", checkpoint, tmp_path / "out")
    wanted = run("generate", tmp_path / "out", "--prompt", "a", "--max-new-tokens", 6).out
    assert generate().out == wanted != first
    assert len(os.listdir(cache.cache_root())) == 1


def test_any_damaged_file_is_rebuilt(generate, monkeypatch):
    monkeypatch.setattr(files, "_LARGEST_INSIDE", 1000)
    wanted = generate().out
    (entry,) = cache.cache_root().iterdir()
    paths = list(entry.iterdir())
    assert len(paths) == 5
    for path in paths:
        os.truncate(path, path.stat().st_size - 1)
        printed = generate()
        assert "Exporting" in printed.err and printed.out == wanted
    monkeypatch.setattr(files, "_LARGEST_INSIDE", 2**30)
    (entry / "te_softmax.json").unlink()
    assert generate().out == wanted and not (entry / "model.onnx.data").exists()


def test_entries_of_version_0_1_0_are_cleared_away(checkpoint, generate, tmp_path):
    namesake = shutil.copytree(checkpoint, tmp_path / "elsewhere/checkpoint")
    ours, other = (cache.cache_root() / f"checkpoint-float32-{digit * 12}" for digit in "01")
    te_softmax.export_pretrained(checkpoint, ours)
    te_softmax.export_pretrained(namesake, other)
    generate()
    assert other.exists() and not ours.exists()


def entry(checkpoint, write, runs_its_code=False, progress=print):
    return cache.entry(
        str(checkpoint), "float32", write, runs_its_code=runs_its_code, progress=progress
    )


def test_which_files_matter(checkpoint):
    def is_exported_again(name, runs_its_code=False):
        (checkpoint / name).parent.mkdir(exist_ok=True)
        exports = []
        for text in ("a", "bb"):
            exports.clear()
            (checkpoint / name).write_text(text)
            with entry(checkpoint, exports.append, runs_its_code):
                pass
        return bool(exports)

    (checkpoint / "model.safetensors.index.json").write_text('{"weight_map": {"w": "part.1"}}')
    read = "config.json generation_config.json model.safetensors pytorch_model.bin part.1 "
    read += "tokenizer.json tokenizer_config.json vocab.txt merges.txt spiece.model "
    read += "chat_template.jinja additional_chat_templates/tools.jinja"
    unread = "train.log tokenizer.log trainer_state.json optimizer.pt training_args.bin train.py "
    unread += "README.md runs/events checkpoint-9/model.safetensors"
    assert [
        name for name in (read + " " + unread).split() if is_exported_again(name)
    ] == read.split()
    assert is_exported_again("own.py", runs_its_code=True)


def test_an_adapter_follows_every_shard_of_its_base(checkpoint, tmp_path):
    (adapter := tmp_path / "adapter").mkdir()
    config = {"base_model_name_or_path": str(checkpoint)}
    (adapter / "adapter_config.json").write_text(json.dumps(config))
    (checkpoint / "model.safetensors.index.json").write_text('{"weight_map": {"w": "part.1"}}')
    exports = []
    for text in ("a", "bb"):
        (checkpoint / "part.1").write_text(text)
        for _ in range(2):
            with entry(adapter, exports.append):
                pass
    assert len(exports) == 2


def test_an_entry_in_use_is_not_replaced(checkpoint):
    def use(text, progress):
        with entry(checkpoint, lambda new: (new / "x").write_text(text), False, progress) as folder:
            return (folder / "x").read_text()

    waits = threading.Event()
    with ThreadPoolExecutor(1) as pool:
        with entry(checkpoint, lambda new: (new / "x").write_text("old")) as folder:
            assert pool.submit(use, "unused", print).result(30) == "old"
            (checkpoint / "config.json").write_text("changed")
            later = pool.submit(use, "new", lambda line: "Waiting" in line and waits.set())
            assert waits.wait(30) and (folder / "x").read_text() == "old"
        assert later.result(30) == "new"


def test_two_processes_at_once(checkpoint, generate):
    command = [sys.executable, "-m", "te_softmax", "generate", checkpoint, "--prompt", "a"]
    command += ["--max-new-tokens", "6"]
    with ThreadPoolExecutor(2) as pool:
        printed = list(pool.map(subprocess.check_output, [command] * 2))
    again = generate()
    assert printed == [again.out.encode()] * 2 and "Exporting" not in again.err
    assert len(os.listdir(cache.cache_root())) == 1
