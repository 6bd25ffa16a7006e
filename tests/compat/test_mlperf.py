"""MLPerf BERT's packed softmax classes."""

import pytest
import torch

import te_softmax
from support.drop_ins import LENGTHS, PACKED, check_with_gradient, packed_inputs, packed_truth
from support.paths import Path


@pytest.mark.parametrize("name", PACKED)
def test_mlperf(name, device, dtype):
    check_with_gradient(*PACKED[name], *(t.to(device, dtype) for t in packed_inputs()[:2]))


def test_mlperf_ignores_lengths_past_the_batch(path):
    x, _, lengths = packed_inputs()
    spare = torch.cat([lengths, lengths])
    out = path(lambda x, n: te_softmax.FastSoftmax()(x, 3, n, 2), x, spare)
    torch.testing.assert_close(out, packed_truth(x, None))


def test_mlperf_dropout_and_mask_gradient(device):
    x, bias = (t.to(device).requires_grad_() for t in packed_inputs()[:2])
    out = te_softmax.FastMaskSoftmaxDropoutFunction.apply(
        x, bias, -1, 3, LENGTHS, 2, 0.5, True, True, None, True
    )
    wanted, grad = packed_truth(x, bias) * (out != 0) * 2, torch.randn_like(x)
    assert 20 < (out == 0).sum() < 70
    torch.testing.assert_close(out, wanted)
    torch.testing.assert_close(*(torch.autograd.grad(y, (x, bias), grad) for y in (out, wanted)))


@pytest.mark.parametrize("kind", ["standard", "fallback", "kernel"])
@pytest.mark.parametrize("name", list(PACKED)[:3])
def test_mlperf_export(name, kind, dynamo, device):
    call, truth = PACKED[name]
    dynamic = [{0: "scores"}, {0: "keys"}, {0: "batch"}]
    run = Path(kind, device).prepare(
        call, packed_inputs(), dynamo=dynamo, dynamic=dynamic, key=("mlperf", name)
    )
    inputs = packed_inputs(torch.tensor([9, 1, 0, 4, 2], dtype=torch.int32))
    torch.testing.assert_close(run(*inputs), truth(*inputs))


@pytest.mark.gpu
def test_mlperf_timers():
    module, x = te_softmax.FastSoftmax(timer=True), packed_inputs()[0].cuda().requires_grad_()
    module(x, 3, LENGTHS, 2).sum().backward()
    torch.cuda.synchronize()
    for part in ("fprop", "dgrad"):
        assert module.timers[f"start_{part}"].elapsed_time(module.timers[f"stop_{part}"]) > 0
