"""An export that fails or is interrupted leaves everything as it was."""

import itertools
import os
import shutil
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import te_softmax
from onnx_ops import Generator
from onnx_ops.artifact.manifest import Manifest
from onnx_ops.artifact.staging import staged_file, staged_folder
from support.models import tiny_gpt2

SIGNALLED = """
import os, sys
from onnx_ops.artifact.manifest import Manifest
from onnx_ops.cli.program import main
Manifest.write = lambda *_: os.kill(os.getpid(), int(sys.argv[1]))
sys.exit(main(sys.argv[2:]))
"""


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.fixture
def place(exported, tmp_path):
    shutil.copytree(exported, tmp_path / "place/old")
    (tmp_path / "place/old/notes.txt").write_text("mine")
    return tmp_path / "place"


@pytest.mark.parametrize("target", ["old", "new/deeper"])
@pytest.mark.parametrize("error", [OSError(28, "No space left on device"), KeyboardInterrupt()])
def test_failure_after_the_graph_is_written(target, error, place, monkeypatch):
    def fail(*_):
        raise error

    before = contents(place)
    monkeypatch.setattr(Manifest, "write", fail)
    with pytest.raises(type(error)):
        te_softmax.export_pretrained(tiny_gpt2(n_layer=1), place / target)
    assert contents(place) == before


@pytest.mark.parametrize("completes", [False, True])
@pytest.mark.parametrize("step", range(5))
def test_interruption_at_each_move(step, completes, place, monkeypatch):
    before, replace, count = contents(place), Path.replace, itertools.count()

    def interrupted(source, target):
        is_now = next(count) == step
        if completes or not is_now:
            replace(source, target)
        if is_now:
            raise KeyboardInterrupt

    monkeypatch.setattr(Path, "replace", interrupted)
    with pytest.raises(KeyboardInterrupt), staged_folder(place / "old", "te_softmax.json") as new:
        for name in ("model.onnx", "model.onnx.data", "te_softmax.json"):
            (new / name).write_text("new")
    assert contents(place) == before


@pytest.mark.parametrize(("number", "status"), [(signal.SIGTERM, 143), (signal.SIGKILL, -9)])
def test_signals(number, status, checkpoint, place):
    before = contents(place)
    command = [sys.executable, "-c", SIGNALLED, str(int(number)), "export", "--no-verify"]
    result = subprocess.run([*command, checkpoint, place / "old"], capture_output=True, text=True)
    assert result.returncode == status and "Traceback" not in result.stderr
    after = contents(place)
    assert before.items() <= after.items() and (after == before) == (number == signal.SIGTERM)

    # The next export clears away what a killed one left, and keeps the user's files.
    te_softmax.export_pretrained(tiny_gpt2(n_layer=1), place / "old")
    assert contents(place).keys() == before.keys()
    assert Generator(place / "old").manifest.layers == 1


@pytest.mark.parametrize("exists", [False, True])
def test_two_exports_into_one_folder_do_not_mix(exists, tmp_path):
    def write(folder, text):
        with staged_folder(folder, "c") as new:
            for name in "abc":
                (new / name).write_text(text)
            together.wait(30)

    together = threading.Barrier(2)
    with ThreadPoolExecutor(2) as pool:
        for folder in (tmp_path / str(i) for i in range(200)):
            if exists:
                folder.mkdir()
            list(pool.map(write, [folder] * 2, "12"))
            assert "".join((folder / name).read_text() for name in "abc") in ("111", "222")


def test_only_ordinary_files_are_replaced_and_they_keep_their_mode(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(OSError, match="cannot write"), staged_file(tmp_path / "pipe"):
        pass
    (file := tmp_path / "private").touch(0o600)
    with staged_file(file) as new:
        new.write_text("new")
    assert (file.read_text(), file.stat().st_mode & 0o777) == ("new", 0o600)


def test_exports_side_by_side_leave_each_other_alone(tmp_path):
    with staged_folder(tmp_path / "a", "x") as a, staged_folder(tmp_path / "b", "x") as b:
        for folder in (a, b):
            (folder / "x").write_text("x")
    (tmp_path / "made").mkdir()
    assert (tmp_path / "a").stat().st_mode == (tmp_path / "made").stat().st_mode
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["a", "b", "made", "x", "x"]
