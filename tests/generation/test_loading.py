"""A generator reads its weights where they lie, and outlives its folder."""

import shutil

import numpy as np
import onnx
import onnx_ir as ir
import pytest

import te_softmax
from onnx_ops import Generator
from onnx_ops.graph.in_place import ModelFile
from support.generation import PROMPTS, token_ids
from support.models import greedy, tiny_gpt2


def test_large_weights_stay_in_the_file(exported):
    whole, model = ir.load(exported / "model.onnx"), ModelFile(exported / "model.onnx").load()
    assert [node.name for node in model.graph] == [node.name for node in whole.graph]
    kinds = set()
    for name, value in whole.graph.initializers.items():
        tensor = model.graph.initializers[name].const_value
        assert isinstance(tensor, ir.ExternalTensor) == (tensor.nbytes >= 2**16)
        assert tensor.tobytes() == value.const_value.tobytes()
        kinds.add(type(tensor))
    assert len(kinds) == 2


def test_weights_at_any_alignment(exported, device, tmp_path):
    path = shutil.copytree(exported, tmp_path / "copy") / "model.onnx"
    model, wanted = onnx.load(path), greedy(tiny_gpt2(), PROMPTS, 8)
    for shift in range(4):
        model.producer_name = "x" * (1 + shift)
        onnx.save(model, path)
        assert (
            token_ids(Generator(path.parent, device=device).generate(PROMPTS, max_new_tokens=8))
            == wanted
        )


@pytest.mark.parametrize("share", [0, 0.001, 0.5, 0.999])
def test_a_file_that_is_cut_short(share, exported, tmp_path):
    path = shutil.copytree(exported, tmp_path / "copy") / "model.onnx"
    path.write_bytes(path.read_bytes()[: int(share * path.stat().st_size)])
    with pytest.raises(ValueError, match="is cut short"):
        Generator(path.parent)


@pytest.mark.parametrize("change", ["removed", "replaced", "linked"])
def test_the_folder_changes_under_a_generator(change, exported, device, tmp_path):
    folder = shutil.copytree(exported, tmp_path / "copy")
    generator = Generator(folder, device=device)
    if change == "removed":
        shutil.rmtree(folder)
    elif change == "replaced":
        te_softmax.export_pretrained(tiny_gpt2(initializer_range=0.1), folder)
    else:
        (tmp_path / "link").hardlink_to(folder / "model.onnx")
    wanted = greedy(tiny_gpt2(), PROMPTS, 8)
    logits = generator.new_batch(3, 64).start(PROMPTS)
    assert np.argmax(logits, 1).tolist() == [tokens[0] for tokens in wanted]
    assert token_ids(generator.generate(PROMPTS, max_new_tokens=8)) == wanted
