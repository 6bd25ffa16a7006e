"""Dropout in softmax: its rate, its seed and its gradients."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from support import reference
from te_softmax import packed_softmax, softmax

LENGTHS = [37, 0, 200, 5]
LAYOUTS = {
    "odd": ((6, 50, 201), lambda x, **k: softmax(x, **k)),
    "causal": ((4, 130, 130), lambda x, **k: softmax(x, causal=True, **k)),
    "streamed": ((2, 40001), lambda x, **k: softmax(x * 0.01, **k)),
    "packed": (
        (2 * sum(n * n for n in LENGTHS),),
        lambda x, **k: packed_softmax(x, LENGTHS, 2, **k),
    ),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_values_rate_and_gradient(layout, device, dtype):
    shape, function = LAYOUTS[layout]
    x = (torch.rand(shape, device=device) - 0.5).to(dtype).requires_grad_()
    out, undropped = function(x, dropout_p=0.25), function(x)
    kept, visible = out != 0, undropped != 0
    assert not (kept & ~visible).any()
    count = visible.sum().item()
    assert abs(kept.sum().item() / count - 0.75) < 5 * (0.25 * 0.75 / count) ** 0.5
    torch.testing.assert_close(out, undropped * kept / 0.75)

    grad = torch.randn_like(out)
    (actual,), (wanted,) = (torch.autograd.grad(y, x, grad) for y in (out, undropped * kept / 0.75))
    assert (actual - wanted).abs().max() <= 4 * torch.finfo(dtype).eps * wanted.abs().max() + 2**-24


def test_draws_are_independent(device):
    kept = (softmax(torch.zeros(1024, 1024, device=device), dropout_p=0.5) != 0).float() * 2 - 1
    for shift in (1, 2, 8, 1024):
        assert (kept * kept.flatten().roll(shift).view_as(kept)).mean().abs() < 5 / 1024
    assert kept.view(-1, 8).mean(0).abs().max() < 5 / 362


def test_follows_the_seed(device):
    x = torch.zeros(64, 64, device=device)
    draws = []
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        draws.append(softmax(x, dropout_p=0.5))
    assert torch.equal(draws[0], draws[1])
    assert not torch.equal(draws[0], draws[2])
    assert not torch.equal(draws[2], softmax(x, dropout_p=0.5))


def test_everything_dropped(device):
    x = torch.randn(4, 9, device=device, requires_grad=True)
    out = softmax(x, dropout_p=1.0)
    out.backward(torch.ones_like(out))
    assert not out.any() and not x.grad.any()


@pytest.mark.parametrize("reentrant", [False, True])
def test_repeats_under_checkpointing(reentrant, device):
    x, grad = (
        torch.randn(8, 33, device=device, requires_grad=True),
        torch.randn(8, 33, device=device),
    )
    results = []
    for run in (lambda f: f(x), lambda f: checkpoint(f, x, use_reentrant=reentrant)):
        torch.manual_seed(3)
        x.grad = None
        run(lambda x: softmax(x, dropout_p=0.4) ** 2).backward(grad)
        results.append(x.grad)
    reference.assert_same_bits(*results)


def test_bias_gradient(device):
    x, bias = (
        torch.randn(3, 5, 12, device=device),
        torch.randn(12, device=device, requires_grad=True),
    )
    out, grad = softmax(x, bias=bias, scale=0.5, dropout_p=0.3), torch.randn_like(x)
    wanted = (x * 0.5 + bias).softmax(-1) * (out != 0) / 0.7
    torch.testing.assert_close(*(torch.autograd.grad(y, bias, grad) for y in (out, wanted)))


@pytest.mark.gpu
@pytest.mark.parametrize("layout", ["odd", "packed"])
def test_cuda_graph_draws_afresh(layout):
    shape, function = LAYOUTS[layout]
    x, grad = (
        torch.randn(shape, device="cuda", requires_grad=True),
        torch.randn(shape, device="cuda"),
    )
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = function(x, dropout_p=0.5)
        (actual,) = torch.autograd.grad(out, x, grad)
    masks = []
    for _ in range(2):
        graph.replay()
        masks.append(out != 0)
        leaf = x.detach().requires_grad_()
        torch.testing.assert_close(
            actual, torch.autograd.grad(function(leaf) * masks[-1] * 2, leaf, grad)[0]
        )
    assert not torch.equal(*masks)
