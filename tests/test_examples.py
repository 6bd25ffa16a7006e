import runpy
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[1] / "export_examples"
COUNTS = "ONNX Runtime counts: 1 4 7 10 13 16 19 22 25 28 31 34 37"
RUNS = [
    ("cached_attention.py", [], "", "fused=False on"),
    ("megatron_gpt.py", [], "", COUNTS),
    ("megatron_gpt.py", [], "64", COUNTS),
    ("megatron_gpt.py", ["--torchscript"], "", COUNTS),
    ("megatron_gpt.py", ["--torchscript"], "64", COUNTS),
]


def test_every_example_is_run():
    assert {run[0] for run in RUNS} == {path.name for path in EXAMPLES.glob("*.py")}


@pytest.mark.parametrize(("script", "arguments", "limit", "wanted"), RUNS)
def test_example(script, arguments, limit, wanted, monkeypatch, capsys):
    monkeypatch.setenv("NVTE_ONNX_KVCACHE_MAX_SEQ_LEN", limit)
    monkeypatch.setattr(sys, "argv", [script, *arguments])
    runpy.run_path(str(EXAMPLES / script), run_name="__main__")
    assert wanted in capsys.readouterr().out
