"""What the two exporters write, in both forms."""

import io
import warnings

import onnx
import pytest
import torch
from onnx.reference import ReferenceEvaluator

import onnx_ops
import te_softmax
from support.paths import Path, Wrapped, as_tuple, export, open_session
from support.problems import PROBLEMS
from te_softmax import attention, cached_attention, softmax

SOME = [
    "softmax-odd",
    "softmax-packed-bias",
    "attention-everything",
    "attention-decode-32-rows",
    "attention-packed-window",
]


def load(*arguments, **keywords):
    model = onnx.load_from_string(export(*arguments, **keywords))
    onnx.checker.check_model(model, full_check=True)
    return model


def op_types(model):
    return [node.op_type for node in model.graph.node]


def cache_inputs():
    return [*(torch.randn(1, 2, n, 8) for n in (1, 1, 1, 4, 4)), torch.tensor([1])]


@pytest.mark.parametrize("name", SOME)
def test_both_forms(name, dynamo, dtype):
    function, inputs = PROBLEMS[name].function(te_softmax), PROBLEMS[name].inputs(dtype)
    how = {"dynamo": dynamo, "key": ("both forms", name, dtype)}
    standard, fused = (load(function, inputs, fused=fused, **how) for fused in (False, True))
    assert {node.domain for node in standard.graph.node} == {""} and not standard.functions
    (node,) = [node for node in fused.graph.node if node.domain == "te_softmax"]
    assert [(f.domain, f.name) for f in fused.functions] == [("te_softmax", node.op_type)]
    assert {a.name for a in node.attribute} == set(fused.functions[0].attribute)

    wanted = as_tuple(Path("torch", "cpu")(function, *inputs))
    for kind in ("standard", "fallback", "kernel"):
        actual = as_tuple(Path(kind, "cpu").prepare(function, inputs, **how)(*inputs))
        torch.testing.assert_close(actual, wanted, equal_nan=True)


@pytest.mark.parametrize(
    ("dynamo", "opset"), [(False, 15), (False, 17), (False, 20), (True, 18), (True, 21), (True, 22)]
)
@pytest.mark.parametrize("name", SOME)
def test_opsets(name, dynamo, opset):
    function, inputs = PROBLEMS[name].function(te_softmax), PROBLEMS[name].inputs(torch.float32)
    wanted = Path("torch", "cpu")(function, *inputs)
    for kind in ("standard", "fallback"):
        run = Path(kind, "cpu").prepare(function, inputs, dynamo=dynamo, opset_version=opset)
        torch.testing.assert_close(run(*inputs), wanted, equal_nan=True)


@pytest.mark.parametrize(("fused", "opset"), [(False, 13), (True, 14)])
def test_old_opsets_are_refused(fused, opset):
    with pytest.raises(ValueError, match=f"opset_version is {opset}.*{opset + 1} or later"):
        export(softmax, [torch.zeros(2, 2)], fused=fused, opset_version=opset)


def test_standard_form_uses_trilu_and_float32(dynamo):
    x = torch.zeros(2, 3, 5, dtype=torch.float16)
    model = load(
        lambda x: softmax(x, causal=True),
        [x],
        fused=False,
        dynamo=dynamo,
        dynamic=[{1: "q", 2: "k"}],
    )
    assert "Trilu" in op_types(model)
    casts = [node.attribute[0].i for node in model.graph.node if node.op_type == "Cast"]
    assert casts == [onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16]


def mixed(x):
    y = x.transpose(1, 2)
    return (
        attention(x, x, x),
        attention(x, x, x, scale=0.2, causal=True, align="top_left"),
        attention(x, x[:, :, :3], x[:, :, :3], window=(1, None), softcap=0.5),
        attention(y, y, y, causal=True).transpose(1, 2),
    )


def test_one_function_serves_nodes_with_different_attributes(path):
    x = torch.randn(2, 3, 5, 8)
    torch.testing.assert_close(path(mixed, x), mixed(x))


@pytest.mark.parametrize("kind", ["kernel", "standard", "fallback"])
def test_default_scale_follows_a_dynamic_head_size(kind, dynamo):
    run = Path(kind, "cpu").prepare(
        lambda x: attention(x, x, x),
        [torch.randn(2, 3, 5, 8)],
        dynamo=dynamo,
        dynamic=[{3: "size"}],
    )
    x = torch.randn(2, 3, 5, 24)
    torch.testing.assert_close(run(x), attention(x, x, x))


def test_inline_runs_outside_onnx_runtime():
    x = torch.randn(2, 3, 5, 8)
    fused = load(mixed, [x], fused=True)
    inlined = onnx_ops.inline(fused)
    onnx.checker.check_model(inlined, full_check=True)
    assert fused.functions and not inlined.functions
    assert [opset.domain for opset in inlined.opset_import] == [""]
    outputs = ReferenceEvaluator(inlined).run(None, {"x0": x.numpy()})
    torch.testing.assert_close(tuple(map(torch.from_numpy, outputs)), mixed(x))


def test_transposes_are_absorbed(dynamo, device):
    def block(q, k, v):
        return attention(*(t.transpose(1, 2) for t in (q, k, v)), causal=True).transpose(1, 2)

    inputs = [torch.randn(2, 40, heads, 8).half() for heads in (4, 2, 2)]
    assert op_types(load(block, inputs, fused=True, dynamo=dynamo)) == ["Attention"]
    wanted = Path("torch", device)(block, *inputs)
    assert torch.equal(
        Path("kernel", device).prepare(block, inputs, dynamo=dynamo)(*inputs), wanted
    )
    torch.testing.assert_close(
        Path("fallback", device).prepare(block, inputs, dynamo=dynamo)(*inputs),
        wanted,
        atol=2e-3,
        rtol=1e-3,
    )


@pytest.mark.parametrize("fused", [False, True])
def test_two_calls_on_one_cache(fused, dynamo):
    def twice(q, k, v, k_cache, v_cache, lengths):
        cached_attention(q, k, v, k_cache, v_cache, lengths)
        return cached_attention(q, v, k, k_cache, v_cache, lengths + 1), k_cache, v_cache

    inputs = cache_inputs()
    run = Path("kernel" if fused else "standard", "cpu").prepare(twice, inputs, dynamo=dynamo)
    torch.testing.assert_close(run(*inputs), Path("torch", "cpu")(twice, *inputs))


@pytest.mark.parametrize("fused", [False, True])
def test_cache_that_is_a_view_is_refused(fused, dynamo):
    def step(q, k, v, both, lengths):
        return cached_attention(q, k, v, both[0], both[1], lengths), both

    q, k, v, *caches, lengths = cache_inputs()
    with pytest.raises(Exception, match="a cache is not an input"):
        export(step, [q, k, v, torch.stack(caches), lengths], fused=fused, dynamo=dynamo)


@pytest.mark.parametrize(("fused", "dynamo"), [(False, False), (True, False), (True, True)])
def test_cache_that_is_not_returned_is_refused(fused, dynamo, tmp_path):
    file = tmp_path / "model.onnx"
    file.write_text("kept")
    model = Wrapped(lambda *inputs: (cached_attention(*inputs), inputs[3])).eval()
    with pytest.raises(Exception, match="does not return a cache"):
        (te_softmax.export if fused else torch.onnx.export)(
            model, tuple(cache_inputs()), file, dynamo=dynamo
        )
    assert list(tmp_path.iterdir()) == [file] and file.read_text() == "kept"


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("name", ["softmax-plain", "attention-plain", "attention-packed"])
def test_dropout_is_refused(name, fused, dynamo):
    function, inputs = (
        PROBLEMS[name].function(te_softmax, dropout_p=0.1),
        PROBLEMS[name].inputs(torch.float32),
    )
    with pytest.raises(Exception, match=r"call model.eval\(\)"):
        export(function, inputs, fused=fused, dynamo=dynamo)


@pytest.mark.parametrize("fused", [False, True])
def test_ready_exported_program(fused):
    function, inputs = (
        PROBLEMS[SOME[3]].function(te_softmax),
        PROBLEMS[SOME[3]].inputs(torch.float32),
    )
    program = torch.export.export(Wrapped(function), tuple(t.clone() for t in inputs))
    model = (te_softmax.export if fused else torch.onnx.export)(program, verbose=False).model_proto
    session = open_session(model.SerializeToString(), "cpu", library=fused)
    outputs = session.run(
        None, {arg.name: t.numpy() for arg, t in zip(session.get_inputs(), inputs, strict=True)}
    )
    torch.testing.assert_close(
        tuple(map(torch.from_numpy, outputs)), function(*inputs), equal_nan=True
    )


def test_files_and_buffers(dynamo, tmp_path):
    model = torch.nn.Sequential(torch.nn.Linear(64, 64), Wrapped(softmax)).eval()
    x, buffer = torch.randn(2, 64), io.BytesIO()
    for target in (tmp_path / "model.onnx", buffer):
        te_softmax.export(model, (x,), target, dynamo=dynamo, input_names=["x"], verbose=False)
    for source in (tmp_path / "model.onnx", buffer.getvalue()):
        for fused in (True, False):
            (out,) = onnx_ops.session(source, device="cpu", fused=fused).run(None, {"x": x.numpy()})
            torch.testing.assert_close(torch.from_numpy(out), model(x))


def test_standard_packed_attention_does_not_square_the_tokens():
    """Scores for every pair of these tokens would take 640 GB."""
    inputs = [*torch.randn(3, 400_000, 1, 4), torch.arange(0, 400_001, 4)]
    out = Path("standard", "cpu")(te_softmax.packed_attention, *inputs)
    torch.testing.assert_close(out, te_softmax.packed_attention(*inputs))


class Weights(torch.nn.Module):
    def __init__(self, softmax):
        super().__init__()
        self.softmax = softmax

    def forward(self, x):
        return self.softmax(x)


@pytest.mark.parametrize("is_ours", [False, True])
def test_a_model_that_reaches_none_of_our_operators_is_pointed_out(
    is_ours, dynamo, tmp_path, recwarn
):
    warnings.simplefilter("always")
    model = Weights(te_softmax.softmax if is_ours else torch.nn.Softmax(-1)).eval()
    inputs, path = (torch.randn(3, 8),), tmp_path / "model.onnx"
    targets = [path, io.BytesIO(), *[None] * dynamo]
    for target in targets:
        te_softmax.export(model, inputs, target, dynamo=dynamo)
    report = te_softmax.verify(model, path, inputs)
    assert report
    assert report.fused_nodes == int(is_ours)
    assert ("no fused node" in str(report)) != is_ours
    said = [warning for warning in recwarn if "no fused node" in str(warning.message)]
    assert [warning.filename for warning in said] == [__file__] * (
        0 if is_ours else len(targets) + 1
    )
