import re
import runpy
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[1] / "export_examples"
COUNTS = "ONNX Runtime counts: 1 4 7 10 13 16 19 22 25 28 31 34 37"
RUNS = [
    ("cached_attention.py", [], "", "fused=False on"),
    ("train_packed_bert.py", ["--steps", "60"], "", "fused=False matches PyTorch"),
    ("megatron_gpt.py", [], "", COUNTS),
    ("megatron_gpt.py", [], "64", COUNTS),
    ("megatron_gpt.py", ["--torchscript"], "", COUNTS),
    ("megatron_gpt.py", ["--torchscript"], "64", COUNTS),
]


def test_every_example_is_run():
    assert {"train_gpt.py", *(run[0] for run in RUNS)} == {
        path.name for path in EXAMPLES.glob("*.py")
    }


@pytest.mark.parametrize(("script", "arguments", "limit", "wanted"), RUNS)
def test_example(script, arguments, limit, wanted, monkeypatch, capsys):
    monkeypatch.setenv("NVTE_ONNX_KVCACHE_MAX_SEQ_LEN", limit)
    monkeypatch.setattr(sys, "argv", [script, *arguments])
    runpy.run_path(str(EXAMPLES / script), run_name="__main__")
    assert wanted in capsys.readouterr().out


def test_trained_gpt_follows_sdpa_and_ships(device, monkeypatch, capsys):
    steps = "60" if device == "cpu" else "300"
    monkeypatch.setattr(sys, "argv", ["train_gpt.py", "--device", device, "--steps", steps])
    runpy.run_path(str(EXAMPLES / "train_gpt.py"), run_name="__main__")
    printed = capsys.readouterr().out
    curve = [(float(a), float(b)) for a, b in re.findall(r"ours (\S+), SDPA (\S+)", printed)]
    assert len(curve) == 10 and curve[-1][0] < 0.75 * curve[0][0]
    assert all(ours == pytest.approx(sdpa, rel=0.02) for ours, sdpa in curve)
    texts = re.findall(r"(?:PyTorch|library|stock ONNX Runtime): (.*)", printed)
    assert len(texts) == 3 and len(set(texts)) == 1
