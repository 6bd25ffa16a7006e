"""Transformer Engine's and Megatron's softmax classes, in PyTorch."""

import math

import pytest
import torch

import onnx_ops
import te_softmax
from support import reference
from support.drop_ins import (
    DENSE,
    LENGTHS,
    PACKED,
    SLICE_LIMIT,
    check_with_gradient,
    dense_inputs,
    engine,
    fill_in_place,
    mega,
    packed_inputs,
)
from te_softmax import FusedScaleMaskSoftmax, attention_mask_func
from te_softmax.compat import megatron


@pytest.mark.parametrize("fusion", ["1", "0"])
@pytest.mark.parametrize("name", DENSE)
def test_values_and_gradients(name, fusion, device, dtype, monkeypatch):
    monkeypatch.setenv("NVTE_MASKED_SOFTMAX_FUSION", fusion)
    (make, truth), (x, hidden) = DENSE[name], dense_inputs()
    before = onnx_ops.kernel_launches()
    check_with_gradient(make(), truth, x.to(device, dtype), hidden.to(device))
    plain = name == "megatron unfused" or (
        fusion == "0" and not name.startswith(("Scaled", "megatron"))
    )
    assert (onnx_ops.kernel_launches() == before) == plain


@pytest.mark.parametrize(
    "name", ["ScaledMaskedSoftmax", "padding_causal", "causal in 1.10", "megatron causal"]
)
def test_compile(name):
    torch.compiler.reset()
    make, truth = DENSE[name]
    check_with_gradient(
        torch.compile(make(), fullgraph=True, backend="aot_eager"), truth, *dense_inputs()
    )


def test_floating_point_mask_goes_through_mask_func():
    x, bias = torch.randn(2, 3, 5, 7), torch.randn(2, 1, 5, 7)
    for module in (
        engine("padding_causal", fill_in_place)(),
        mega("causal", True, fill_in_place)(),
    ):
        torch.testing.assert_close(
            module(x, bias), reference.softmax(x, scale=0.3, bias=bias, causal=True)
        )


def test_hidden_keys_get_nothing_at_very_low_scores():
    x = torch.tensor([[[[-20000.0, 0], [0, 0]]]])
    assert FusedScaleMaskSoftmax(attention_mask_func)(x, None, "causal").tolist() == [
        [[[1, 0], [0.5, 0.5]]]
    ]


def test_engine_helpers():
    module, (x, hidden) = FusedScaleMaskSoftmax(attention_mask_func), dense_inputs()
    out = module(x, hidden, "padding_causal", 0.5)
    assert module.is_kernel_available(hidden, 1, 1, 3, 100003)
    assert not module.is_kernel_available(hidden.float(), 2, 3, 5, 7)
    assert torch.equal(module.forward_fused_softmax(x, hidden, 0.5), out)
    torch.testing.assert_close(module.forward_torch_softmax(x, hidden, 0.5), out)
    assert [module.get_batch_per_block(n) for n in (16, 17, 128, 129)] == [16, 8, 8, 4]
    assert attention_mask_func(x, hidden)[0, 0, 0, 0] == -math.inf
    with te_softmax.onnx_export(True):
        assert te_softmax.is_in_onnx_export_mode()
        assert torch.equal(module(x, hidden, "padding_causal", 0.5), out)
    assert not te_softmax.is_in_onnx_export_mode()


def test_bad_arguments(monkeypatch):
    with pytest.raises(ValueError, match="'future'; expected one of no_mask"):
        engine("future")()(*dense_inputs())
    with pytest.raises(ValueError, match=r"expected \[batch, heads"):
        engine("causal")()(torch.zeros(2, 2), None)
    with pytest.raises(ValueError, match="both set"):
        megatron.FusedScaleMaskSoftmax(True, True, "causal", True, attention_mask_func, True, None)
    with pytest.raises(ValueError, match="batch is 4"):
        te_softmax.FastSoftmax()(torch.zeros(45), 4, LENGTHS, 1)
    monkeypatch.setenv(SLICE_LIMIT, "many")
    with pytest.raises(ValueError, match=f"{SLICE_LIMIT} is 'many'"):
        engine("causal")()


def test_megatron_softmax_offset():
    x, offset = torch.randn(2, 3, 5, 5), torch.randn(3)
    weights = (x * 0.3).exp().tril()
    for given in (offset, offset.view(1, 3, 1, 1), offset[0]):
        wanted = weights / (weights.sum(-1, keepdim=True) + given.exp().view(-1, 1, 1))
        torch.testing.assert_close(mega("causal")()(x, None, given), wanted)
    with pytest.raises(ValueError, match=r"softmax_offset has shape \[2\]; .* of the 3 heads"):
        mega("causal")()(x, None, offset[:2])


@pytest.mark.parametrize("keys", [0, 9, 1100])
@pytest.mark.parametrize("fusion", [True, False])
def test_megatron_softmax_offset_is_fused_and_learns(fusion, keys, device, dtype):
    def truth(x, hidden, offset):
        return reference.softmax(x, ~hidden, scale=0.3, window=(700, 0), sinks=offset)

    x, grad = torch.randn(2, 2, 3, 9, keys, device=device).to(dtype)
    hidden = torch.rand(2, 1, 9, keys, device=device) < 0.3
    hidden[0, 0, 4] = True
    offset, results = torch.randn(3, device=device).to(dtype), []
    module = mega("causal", fusion, fill_with_inf, window_size=(700, 0))()
    before = onnx_ops.kernel_launches()
    for run, precision in ((module, dtype), (truth, dtype), (truth, torch.float64)):
        leaves = [t.to(precision).requires_grad_() for t in (x.clone(), offset.clone())]
        out = run(leaves[0], hidden, leaves[1])
        results.append((out.detach(), *torch.autograd.grad(out, leaves, grad.to(precision))))
    for factor, triple in zip((2, 3, 3), zip(*results, strict=True), strict=True):
        reference.assert_accurate(*triple, factor)
    launches = sum(onnx_ops.kernel_launches().values()) - sum(before.values())
    assert launches == (2 if fusion and keys else 0)


def fill_with_inf(scores, hidden):
    return scores.masked_fill(hidden, -math.inf)


@pytest.mark.parametrize("learns", [False, True])
def test_megatron_softmax_offset_compiles(learns):
    torch.compiler.reset()
    module, x = mega("causal")(), torch.randn(2, 3, 5, 5, requires_grad=True)
    offset = torch.randn(3, requires_grad=learns)
    compiled = torch.compile(module, backend="aot_eager", fullgraph=True)
    results = []
    for run in (compiled, lambda x, _, s: reference.softmax(x, scale=0.3, causal=True, sinks=s)):
        out = run(x, None, offset)
        results.append((out, torch.autograd.grad(out.square().sum(), [x, offset][: 1 + learns])))
    torch.testing.assert_close(*results)


def test_functions_on_a_device_without_kernels(monkeypatch):
    monkeypatch.setattr("te_softmax.functional.has_kernels", lambda _: False)
    make, truth = DENSE["ScaledMaskedSoftmax"]
    before = onnx_ops.kernel_launches()
    check_with_gradient(make(), truth, *dense_inputs())
    check_with_gradient(*PACKED["FastMaskSoftmax"], *packed_inputs()[:2])
    assert onnx_ops.kernel_launches() == before


def test_training_follows_plain_pytorch(device, monkeypatch):
    curves = []
    for fusion in "10":
        monkeypatch.setenv("NVTE_MASKED_SOFTMAX_FUSION", fusion)
        torch.manual_seed(0)
        project, softmax = (
            torch.nn.Linear(8, 8).to(device),
            FusedScaleMaskSoftmax(attention_mask_func),
        )
        optimiser, x = (
            torch.optim.SGD(project.parameters(), 2.0),
            torch.randn(4, 2, 12, 8, device=device),
        )
        losses = []
        for _ in range(30):
            losses.append(
                (softmax(project(x) @ x.mT, None, "causal", 0.35) @ x - x).square().mean()
            )
            optimiser.zero_grad()
            losses[-1].backward()
            optimiser.step()
        curves.append(torch.stack(losses).detach())
    assert curves[0][-1] < curves[0][0] / 3
    torch.testing.assert_close(*curves, rtol=1e-4, atol=0)
