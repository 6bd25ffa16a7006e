"""The `fuse` command."""

import onnx
import torch

from onnx_ops.cli.program import main
from support.fusion import Stock, assert_equal_results
from support.models import tiny
from support.paths import export


def test_command(tmp_path, capsys):
    source, target = tmp_path / "in.onnx", tmp_path / "other folder" / "out.onnx"
    model = export(
        Stock(tiny("BertModel")),
        [torch.ones(1, 3, dtype=torch.int64)] * 2,
        fused=False,
        opset_version=14,
    )
    onnx.save(onnx.load_from_string(model), source, save_as_external_data=True)
    assert main(["fuse", str(source), str(target)]) == 1
    assert "a folder that exists" in capsys.readouterr().err
    target.parent.mkdir()
    assert main(["fuse", str(source), str(target)]) == 0
    assert capsys.readouterr().out.endswith(f": fused\nFused 2 of 2, and wrote {target}\n")
    assert_equal_results(model, onnx.load(target), [torch.tensor([[5, 9, 0]])] * 2, 1e-4)

    source.write_bytes(model[:5000])
    assert main(["fuse", str(source), str(target)]) == 1
    assert "cut short" in capsys.readouterr().err and onnx.load(target).functions
