"""Transformer Engine's and Megatron's softmax classes, exported to ONNX."""

import copy

import onnx
import pytest
import torch

import te_softmax
from support.drop_ins import (
    DENSE,
    SLICE_LIMIT,
    dense_inputs,
    engine,
    mega,
)
from support.paths import ORT_PATHS, Path, export
from te_softmax import FusedScaleMaskSoftmax, attention_mask_func


@pytest.mark.parametrize("name", DENSE)
def test_export(name, dynamo):
    make, truth = DENSE[name]
    dynamic = [{0: "batch", 2: "queries", 3: "keys"}] * 2
    for kind in (
        ("standard", "fallback")
        if name == "megatron unfused"
        else ("standard", "fallback", "kernel")
    ):
        run = Path(kind, "cpu").prepare(
            make(), dense_inputs(), dynamo=dynamo, dynamic=dynamic, key=("drop-in", name)
        )
        for shape in [(1, 9, 9), (3, 4, 11), (2, 1, 6)]:
            inputs = dense_inputs(*shape)
            torch.testing.assert_close(run(*inputs), truth(*inputs))


@pytest.mark.parametrize("kind", ["standard", "fallback", "kernel"])
def test_megatron_softmax_offset(kind, dynamo, device):
    module, offset = mega("causal")(), torch.randn(dense_inputs()[0].shape[1])
    dynamic = [{0: "batch", 2: "queries", 3: "keys"}] * 2 + [{}]
    example = [*dense_inputs(), offset]
    run = Path(kind, device).prepare(module, example, dynamo=dynamo, dynamic=dynamic, key="offset")
    inputs = *dense_inputs(3, 4, 11), offset
    exactly = {"atol": 0, "rtol": 0} if kind == "kernel" else {}
    torch.testing.assert_close(run(*inputs), Path("torch", device)(module, *inputs), **exactly)


def test_slice_of_the_triangle_never_replaces_top_left(monkeypatch):
    monkeypatch.setenv(SLICE_LIMIT, "16")
    inputs = dense_inputs()
    with pytest.raises(ValueError, match="unset the variable, or use 'causal_bottom_right'"):
        export(engine("causal", version="1.13")(), inputs, fused=True, dynamo=False)
    make, truth = DENSE["causal in 2.0"]
    torch.testing.assert_close(Path("kernel", "cpu")(make(), *inputs), truth(*inputs))


def test_fp32_compute():
    class Exp(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, scale):
            return (x.float() * scale).exp().to(x.dtype)

        @staticmethod
        @te_softmax.fp32_compute
        def symbolic(g, x, scale):
            return g.op("Exp", g.op("Mul", x, g.op("Constant", value_t=torch.tensor(scale))))

    x = torch.randn(2, 3).bfloat16()
    torch.testing.assert_close(
        Path("standard", "cpu")(lambda x: Exp.apply(x, 0.3), x), Exp.apply(x, 0.3)
    )


@pytest.mark.parametrize("kind", ["standard", "kernel"])
def test_function_with_a_computed_scale(kind, dynamo):
    def call(x):
        return te_softmax.ScaledSoftmax.apply(x, x.size(-1) ** -0.5)

    x = torch.randn(2, 3, 24)
    torch.testing.assert_close(
        Path(kind, "cpu").prepare(call, [x], dynamo=dynamo, dynamic=[{1: "rows"}])(x), call(x)
    )


class TwoLayers(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first = FusedScaleMaskSoftmax(attention_mask_func)
        self.second = copy.deepcopy(self.first)

    def forward(self, x, hidden):
        return self.second(self.first(x, None, "causal", 0.3), hidden, "padding_causal")


@pytest.mark.parametrize("limit", [0, 40])
@pytest.mark.parametrize("path", ORT_PATHS)
def test_one_graph_for_prompt_chunk_and_token(path, limit, dynamo, monkeypatch):
    monkeypatch.setenv(SLICE_LIMIT, str(limit))
    model, dynamic = TwoLayers(), [{2: "queries", 3: "keys"}] * 2
    run = path.prepare(
        model, dense_inputs(2, 1, 3), dynamo=dynamo, dynamic=dynamic, key=("two layers", limit)
    )
    for queries, keys in [(9, 9), (4, 13), (1, 14), (1, 40), (40, 40), (1, 1)]:
        inputs = dense_inputs(2, queries, keys)
        torch.testing.assert_close(run(*inputs), model(*inputs))
    for queries, keys in [(1, 41), (2, 41), (41, 41), (41, 40), (3, 90)]:
        inputs = dense_inputs(2, queries, keys)
        if limit:
            with pytest.raises(Exception, match="Reshape"):
                run(*inputs)
        else:
            torch.testing.assert_close(run(*inputs), model(*inputs))


@pytest.mark.parametrize("fused", [False, True])
def test_layers_share_one_triangle(fused, dynamo, monkeypatch):
    monkeypatch.setenv(SLICE_LIMIT, "300")
    model = TwoLayers().half().float()
    assert model.first.onnx_causal_mask is model.second.onnx_causal_mask and not model.state_dict()
    file = export(
        model, dense_inputs(), fused=fused, dynamo=dynamo, dynamic=[{2: "queries", 3: "keys"}] * 2
    )
    types = {node.op_type for node in onnx.load_from_string(file).graph.node}
    assert 300**2 < len(file) < 2 * 300**2 and "Slice" in types and "Trilu" not in types
    too_long = dense_inputs(1, 1, 301)
    with pytest.raises(Exception, match=f"{SLICE_LIMIT}=300|Reshape"):
        Path("kernel" if fused else "standard", "cpu").prepare(model, too_long, dynamo=dynamo)(
            *too_long
        )
