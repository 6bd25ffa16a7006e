"""PyTorch's SDPA and the modules built on it: as a function, replaced, and exported."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention.bias import causal_lower_right, causal_upper_left
from torch.nn.functional import scaled_dot_product_attention as imported_early
from torch.utils.checkpoint import checkpoint

import onnx_ops
import te_softmax

# The axes before the tokens of q, k and v; the shape of a mask; keywords
CALLS = [
    ([(2, 4)] * 3, None, {"is_causal": True, "scale": 0.2}),
    ([()] * 3, (5, 7), {}),
    ([(3,)] * 3, (3, 1, 7), {}),
    ([(4,), (2,), (2,)], (4, 5, 7), {"enable_gqa": True}),
    ([(2, 3, 4)] * 3, (3, 1, 5, 7), {}),
    ([(1, 4), (2, 1), (2, 1)], (2, 1, 1, 7), {}),
    ([(2, 1), (4,), (2, 4)], None, {}),
    ([(2, 4), (2, 2), (2, 1)], None, {"enable_gqa": True, "is_causal": True}),
]


def launches():
    return sum(onnx_ops.kernel_launches().values())


@pytest.mark.parametrize(("axes", "mask_shape", "options"), CALLS)
@pytest.mark.parametrize("is_bias", [False, True])
def test_has_pytorchs_meaning(axes, mask_shape, options, is_bias, device):
    ends = (5, 8), (7, 8), (7, 16)
    inputs = [torch.randn(*start, *end) for start, end in zip(axes, ends, strict=True)]
    if mask_shape:
        inputs.append(torch.randn(mask_shape) if is_bias else torch.rand(mask_shape) > 0.6)
    results = []
    for function, to in (
        (te_softmax.scaled_dot_product_attention, lambda t: t.to(device)),
        (F.scaled_dot_product_attention, lambda t: t.double() if t.is_floating_point() else t),
    ):
        own = [to(t.clone()).requires_grad_(t.is_floating_point()) for t in inputs]
        out = function(*own, **options)
        grads = torch.autograd.grad(out.square().sum(), [t for t in own if t.requires_grad])
        results.append([t.cpu().float() for t in (out, *grads)])
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("bias", [causal_lower_right, causal_upper_left])
def test_causal_biases(bias):
    inputs = *(torch.randn(2, 4, n, 8) for n in (5, 7, 7)), bias(5, 7)
    wanted = F.scaled_dot_product_attention(*inputs)
    torch.testing.assert_close(te_softmax.scaled_dot_product_attention(*inputs), wanted)


def test_refusals():
    q, k = torch.randn(2, 4, 5, 8), torch.randn(2, 2, 5, 8)
    nested = torch.nested.nested_tensor([q[0], q[1]])
    for inputs, message in [
        ((q, k, k), "enable_gqa=True"),
        ((q, q, q, torch.ones(5, 5, dtype=torch.int64)), "attn_mask is torch.int64"),
        ([q.double()] * 3, "float64"),
        ([nested] * 3, "nested"),
        ([q[0, 0, 0]] * 3, "two axes"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            te_softmax.scaled_dot_product_attention(*inputs)


class Direct(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv = nn.Linear(16, 48)

    def forward(self, x, padding):
        q, k, v = (t.view(*x.shape[:2], 2, 8).transpose(1, 2) for t in self.qkv(x).split(16, 2))
        return imported_early(q, k, v, ~padding[:, None, None, :]).transpose(1, 2).flatten(2)


class MultiHead(nn.Module):
    def __init__(self, need_weights=False):
        super().__init__()
        self.attention = nn.MultiheadAttention(16, 2, batch_first=True, add_bias_kv=True)
        self.need_weights = need_weights

    def forward(self, x, padding):
        out, weights = self.attention(x, x, x, padding, self.need_weights)
        return out if weights is None else out + weights[..., :1]


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        layer = nn.TransformerEncoderLayer(16, 2, 24, 0.0, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, 2)

    def forward(self, x, padding):
        return self.encoder(x, src_key_padding_mask=padding) * ~padding[..., None]


MODELS = {
    "direct": Direct,
    "heads": MultiHead,
    "weights": lambda: MultiHead(True),
    "stack": Encoder,
}


def example(batch, tokens, device="cpu"):
    padding = torch.arange(tokens) > torch.randint(tokens, (batch, 1))
    return torch.randn(batch, tokens, 16, device=device), padding.to(device)


@pytest.mark.filterwarnings("ignore:.*need_weights=False")
@pytest.mark.parametrize("name", MODELS)
def test_replaced_in_training_and_inference(name, device):
    theirs, inputs = MODELS[name]().to(device), example(3, 6, device)
    ours, wanted = copy.deepcopy(theirs), theirs(*inputs)
    wanted.square().sum().backward()
    with te_softmax.replace_sdpa():
        with te_softmax.replace_sdpa():
            before = launches()
        checkpoint(ours, *inputs, use_reentrant=False).square().sum().backward()
        trained = launches()
        with torch.inference_mode():
            actual = ours.eval()(*inputs)
    assert before < trained < (after := launches())
    torch.testing.assert_close(actual, wanted, atol=1e-5, rtol=1e-4)
    grads = [[weight.grad for weight in model.parameters()] for model in (ours, theirs)]
    torch.testing.assert_close(*grads, atol=1e-4, rtol=1e-4)
    ours.train()(*inputs)
    assert launches() == after and F.scaled_dot_product_attention is imported_early
    assert torch.backends.mha.get_fastpath_enabled()


def test_stored_weights_are_pointed_out():
    with te_softmax.replace_sdpa(), pytest.warns(UserWarning, match="need_weights=False"):
        MultiHead(True)(*example(2, 3))


def test_a_compiled_model_follows_the_block():
    model, inputs = Encoder(), example(2, 5)
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    wanted, before = compiled(*inputs), launches()
    with te_softmax.replace_sdpa():
        torch.testing.assert_close(compiled(*inputs), wanted)
    assert launches() == before + 2


@pytest.mark.parametrize("name", MODELS)
def test_an_unchanged_model_exports_fused(name, dynamo, tmp_path):
    model, path, axes = MODELS[name]().eval(), tmp_path / "model.onnx", {0: "batch", 1: "tokens"}
    options = {"dynamic_shapes": (axes, axes)}
    if not dynamo:
        options = {"input_names": ["x", "padding"], "dynamic_axes": {"x": axes, "padding": axes}}
    with torch.no_grad():
        te_softmax.export(model, example(2, 4), path, dynamo=dynamo, **options)
    report = te_softmax.verify(model, path, [example(3, 9), example(1, 1)])
    assert report and report.fused_nodes == 1 + (name == "stack"), str(report)


class Pools(nn.Module):
    def __init__(self):
        super().__init__()
        self.query = nn.Parameter(torch.randn(1, 2, 3, 8))

    def forward(self, x):
        return F.scaled_dot_product_attention(self.query, x, x)


def test_a_learned_query_serves_any_batch(tmp_path):
    model, path, axes = Pools(), tmp_path / "model.onnx", {"x": {0: "batch"}}
    x = torch.randn(3, 2, 5, 8)
    te_softmax.export(model, (x[:1],), path, dynamo=False, input_names=["x"], dynamic_axes=axes)
    report = te_softmax.verify(model, path, (x,))
    assert report and report.fused_nodes == 1, str(report)


def test_an_export_inside_the_replacement(dynamo, tmp_path):
    model, inputs = MODELS["stack"]().eval(), example(2, 4)
    with te_softmax.replace_sdpa():
        te_softmax.export(model, inputs, tmp_path / "model.onnx", dynamo=dynamo)
    report = te_softmax.verify(model, tmp_path / "model.onnx", inputs)
    assert report and report.fused_nodes == 2, str(report)


def test_a_captured_program_exports_fused(tmp_path):
    model, inputs = Direct().eval(), example(2, 4)
    te_softmax.export(torch.export.export(model, inputs), inputs, tmp_path / "model.onnx")
    report = te_softmax.verify(model, tmp_path / "model.onnx", inputs)
    assert report and report.fused_nodes == 1


def test_what_we_cannot_fuse_still_exports(tmp_path):
    x, padding = example(2, 4)
    with pytest.warns(UserWarning) as said:
        te_softmax.export(Direct().double(), (x.double(), padding), tmp_path / "a", dynamo=False)
        te_softmax.export(Direct(), (x, padding), tmp_path / "b", dynamo=False, opset_version=14)
    assert any("not fused, since it has the type torch.float64" in str(w.message) for w in said)
    assert (tmp_path / "a").is_file() and (tmp_path / "b").is_file()


def test_a_captured_call_that_we_cannot_fuse_is_pointed_out(tmp_path):
    x, padding = example(2, 4)
    inputs = x.double(), padding
    program = torch.export.export(Direct().double().eval(), inputs)
    with pytest.warns(UserWarning, match="not fused, since it has the type torch.float64"):
        te_softmax.export(program, inputs, tmp_path / "model.onnx")
    assert (tmp_path / "model.onnx").is_file()


def test_autocast_does_not_narrow_float64():
    x = torch.randn(1, 2, 3, 8, dtype=torch.float64)
    with torch.autocast("cpu"), pytest.raises((TypeError, ValueError), match="float64"):
        te_softmax.scaled_dot_product_attention(x, x, x)
