"""Where the commands look for a model's weights, and how they write those of any size."""

import json
import os
import shutil

import numpy as np
import onnx
import onnx.parser
import pytest

import onnx_ops
from onnx_ops.graph import files
from support.paths import open_session

X = np.random.default_rng(0).standard_normal((1, 2, 4, 4), np.float32)
PLACES = ["initializer", "attribute", "subgraph", "function"]


@pytest.fixture(params=["fuse", "inline"])
def command(request):
    return request.param


def write(path, place="initializer", location="weights", opset=15):
    """Attention and a product with a weight, which lies in the file `weights` beside `path`."""
    branch = "b () => (float[4, 20000] c) { c = Constant<value = float {0}>() }"
    source = {
        "initializer": "",
        "attribute": "w = Constant<value = float {0}>()",
        "subgraph": f"t = Constant<value = bool {{1}}>() w = If(t) <then_branch = {branch}, "
        f"else_branch = {branch}>",
        "function": "w = local.Weight()",
    }[place]
    function = f"""<domain: "local", opset_import: ["" : {opset}]>
        Weight () => (c) {{ c = Constant<value = float {{0}}>() }}"""
    model = onnx.parser.parse_model(f"""
        <ir_version: 8, opset_import: ["" : {opset}, "local" : 1]>
        g (float[1, 2, 4, 4] x) => (float[1, 2, 4, 20000] y) {{
            scores = MatMul(x, x)
            p = Softmax<axis = 3>(scores)
            out = MatMul(p, x)
            {source}
            y = MatMul(out, w)
        }}
        {function if place == "function" else ""}""")
    weight = np.random.default_rng(1).standard_normal((4, 20000), np.float32)
    (path.parent / "weights").write_bytes(weight.tobytes())
    if place == "initializer":
        tensors = [model.graph.initializer.add()]
    elif place == "subgraph":
        tensors = [branch.g.node[0].attribute[0].t for branch in model.graph.node[-2].attribute]
    else:
        node = model.functions[0].node[0] if model.functions else model.graph.node[-2]
        tensors = [node.attribute[0].t]
    for tensor in tensors:
        tensor.CopyFrom(onnx.TensorProto(name="w", data_type=1, dims=weight.shape))
        tensor.data_location = onnx.TensorProto.EXTERNAL
        tensor.external_data.add(key="location", value=os.fspath(location))
    path.write_bytes(model.SerializeToString())
    weights = np.exp(X.astype(float) @ X)
    return weights / weights.sum(-1, keepdims=True) @ X @ weight


def assert_gives(path, wanted):
    (actual,) = open_session(path, "cpu", library=True).run(None, {"x": X})
    np.testing.assert_allclose(actual, wanted, atol=1e-5, rtol=0)


def as_in_the_hubs_cache(folder):
    """Moves the files to blobs/, under other names. Returns a folder of links to them."""
    blobs, snapshot = folder.parent / "cache/blobs", folder.parent / "cache/snapshots/main"
    blobs.mkdir(parents=True), snapshot.mkdir(parents=True)
    for number, file in enumerate(folder.iterdir()):
        file.rename(blobs / str(number))
        (snapshot / file.name).symlink_to(f"../../blobs/{number}")
    return snapshot


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "folder").mkdir()
    return tmp_path / "folder"


@pytest.mark.parametrize("is_large", [False, True], ids=["small", "large"])
@pytest.mark.parametrize(("place", "opset"), [(p, n) for p in PLACES for n in (11, 15)])
def test_a_model_and_weights_that_are_links(
    place, opset, is_large, command, folder, run, tmp_path, monkeypatch
):
    if is_large:
        monkeypatch.setattr(files, "_LARGEST_INSIDE", 1000)
    wanted = write(folder / "model.onnx", place, opset=opset)
    snapshot, target = as_in_the_hubs_cache(folder), tmp_path / "out.onnx"
    answer = json.loads(run(command, snapshot / "model.onnx", target, "--json").out)
    shutil.rmtree(tmp_path / "cache")
    assert answer["file"] == str(target)
    assert_gives(target, wanted)
    if command == "fuse":
        assert answer["nodes"][0]["fused"] == ((place, opset) != ("function", 11))
    assert (target.stat().st_size < 20000) == is_large


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("way", ["relative", "absolute", "link", "linked folder", "linked model"])
def test_a_file_cannot_reach_outside_its_folder(way, place, command, folder, run, tmp_path):
    secret, source = tmp_path / "folder-private/secret", folder / "model.onnx"
    locations = {"relative": "../folder-private/secret", "absolute": secret}
    locations |= {"linked folder": "more/secret"}
    write(source, place, locations.get(way, "weights"))
    secret.parent.mkdir()
    (folder / "weights").rename(secret)
    if way == "linked model":
        source = as_in_the_hubs_cache(folder) / "model.onnx"
    (source.parent / "weights").symlink_to(secret)
    (source.parent / "more").symlink_to(secret.parent)
    printed = run(command, source, tmp_path / "out.onnx", status=1)
    assert f"is outside the folder of model.onnx, at {secret}" in printed.err
    assert not (tmp_path / "out.onnx").exists()


def test_a_model_in_memory_cannot_reach_outside_the_working_folder(folder, tmp_path, monkeypatch):
    write(tmp_path / "model.onnx", location="../weights", opset=11)
    model = onnx.load(tmp_path / "model.onnx", load_external_data=False)
    model.graph.initializer[0].dims[1] = 1  # small enough to be read
    monkeypatch.chdir(folder)
    with pytest.raises(ValueError, match="outside"):
        onnx_ops.fuse(model)


def test_the_sources_weights_are_not_overwritten(command, folder, run, monkeypatch):
    monkeypatch.setattr(files, "_LARGEST_INSIDE", 1000)
    source = folder / "original.onnx"
    wanted = write(source, location="model.onnx.data")
    (folder / "weights").rename(folder / "model.onnx.data")
    assert "holds the weights of" in run(command, source, folder / "model.onnx", status=1).err
    assert_gives(source, wanted)
    source = source.rename(folder / "model.onnx")
    run(command, source, source)
    assert_gives(source, wanted)


@pytest.fixture
def linked(exported, tmp_path):
    path = shutil.copytree(exported, tmp_path / "copy") / "model.onnx"
    onnx.save(onnx.load(path), path, save_as_external_data=True, location="weights")
    return as_in_the_hubs_cache(path.parent)


def test_generating_from_a_folder_of_links(linked, exported, device):
    wanted = onnx_ops.Generator(exported, device=device).generate(["abc"])
    assert onnx_ops.Generator(linked, device=device).generate(["abc"]) == wanted


def test_inlining_a_folder_of_links(linked, exported, run, tmp_path):
    run("inline", linked, tmp_path / "out")
    assert sorted(os.listdir(tmp_path / "out")) == sorted(os.listdir(exported))
    (tmp_path / "secret").write_text("secret")
    (linked / "notes.txt").symlink_to(tmp_path / "secret")
    assert "notes.txt is outside" in run("inline", linked, tmp_path / "again", status=1).err
    assert not (tmp_path / "again").exists()
