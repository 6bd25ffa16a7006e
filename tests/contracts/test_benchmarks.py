"""The benchmarks' command, as far as it runs without a GPU."""

import shutil
import subprocess
import sys

from support import ROOT

BENCHMARKS = ROOT / "benchmarks"


def run(*arguments):
    return subprocess.run([sys.executable, BENCHMARKS, *arguments], capture_output=True, text=True)


def test_plot_shows_the_recorded_times(tmp_path):
    folder = shutil.copytree(BENCHMARKS / "results", tmp_path / "results")
    (folder / "speed.svg").unlink()
    rows = [
        f"step {dtype} batch 7,{what},{us},a GPU"
        for dtype in ("fp16", "bf16")
        for what, us in (("ours", 100), ("hand-built-gqa", 77))
    ]
    (folder / "decode_step.csv").write_text("\n".join(["case,what,microseconds,machine", *rows]))
    assert run("plot", "--results", folder).returncode == 0
    drawing = (folder / "speed.svg").read_text()
    assert ">batch 7<" in drawing and drawing.count(">0.77<") == 2


def test_refusals(tmp_path):
    assert "no benchmark 'flash'; choose from attention" in run("flash").stderr
    result = run("plot", "--results", tmp_path)
    assert result.returncode == 1 and "run these first: attention" in result.stderr
