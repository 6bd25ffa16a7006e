"""The known faults of the backward pass."""

import pytest
import torch

from support import reference
from support.cases import (
    CASES,
    INF,
    LAYOUTS,
    NAN,
    T,
    close,
    in_fp32_and_fp16,
    keep,
    packed,
    typed,
    values,
)
from te_softmax import attention, softmax

pytestmark = in_fp32_and_fp16


@pytest.mark.parametrize("queries", [1, 17])
def test_many_heads_with_backward(queries, device, dtype):
    v = values(1, 3).repeat(1, 65537, 1, 1).to(device, dtype).requires_grad_()
    out = attention(v.new_zeros(1, 65537, queries, 8), torch.zeros_like(v), v)
    close(out.detach().cpu(), 2)
    out.sum().backward()
    close(v.grad.cpu(), queries / 2)


def test_large_grid_softmax_backward(device, dtype):
    x = torch.zeros(65537, 1, 1, 2, dtype=dtype, device=device, requires_grad=True)
    softmax(x)[..., 0].sum().backward()
    close(x.grad.cpu(), [0.25, -0.25])


@pytest.mark.parametrize("layout", [*LAYOUTS, "same rows", "same columns"])
def test_gradient_strides(layout, device, dtype):
    x = torch.randn(2, 3, 5, 37, device=device).to(dtype).requires_grad_()
    grad = torch.randn_like(x)
    repeats = {"same rows": grad[0, 0, 0].expand_as(x), "same columns": grad[..., :1].expand_as(x)}
    grad = repeats[layout] if layout in repeats else LAYOUTS[layout](grad)
    a, b = (torch.autograd.grad(softmax(x), x, g)[0] for g in (grad, grad.contiguous()))
    reference.assert_same_bits(a, b)


def test_empty_row_has_no_gradient(device, dtype):
    x = torch.zeros(1, 1, 2, 4, dtype=dtype, device=device, requires_grad=True)
    bias = torch.zeros(2, 4, device=device, requires_grad=True)
    grad = T([[1, 0, 0, 0], [NAN, 1, INF, 2]], dtype=dtype, device=device).view_as(x)
    softmax(x, keep([1], [0]).to(device), bias=bias).backward(grad)
    for t in (x, bias):
        close(t.grad.cpu(), [[3 / 16, -1 / 16, -1 / 16, -1 / 16], [0, 0, 0, 0]])


def gradients(function, inputs, device, dtype):
    """With an incoming gradient of 1."""
    inputs = [
        t.to(device, copy=True).requires_grad_(t.is_floating_point()) for t in typed(inputs, dtype)
    ]
    learned = [t for t in inputs if t.requires_grad]
    return [t.cpu() for t in torch.autograd.grad(function(*inputs).sum(), learned)]


# case: the gradient of v. Those of q and k are 0.
GRADIENTS = {
    "empty sequence in attention": packed(values(0, 1, 1, 0))[0],
    "packed tail": packed(values(1, 1, 1, 1, 0, 0))[0],
    "only a tail": 0,
    "no packed keys": 0,
    "no tokens": 0,
    "left padding": values(0, 1.5, 0.5),
    "more queries than keys": values(1.5, 0.5),
    "window edge": values(1.5, 1, 1, 0.5),
    "mask with holes": values(0, 0.5, 0, 0.5),
    "head order": 2,
    "lowest bias is not hidden": 10,
    "no keys": 0,
    "no queries": 0,
    "no batch": 0,
    "no heads": 0,
    "no head size": 0.5,
    "scale of zero": values(1.5, 0.5),
}


@pytest.mark.parametrize("name", GRADIENTS)
def test_case_backward(name, device, dtype):
    results = gradients(*CASES[name][:2], device, dtype)
    for actual, wanted in zip(results, [0, 0, GRADIENTS[name]], strict=True):
        close(actual, wanted)


def test_huge_scores_backward(device, dtype):
    close(gradients(*CASES["huge scores"][:2], device, dtype)[2], values(10, 10, 0, size=64))


def test_no_value_size_backward(device, dtype):
    inputs = [torch.ones(1, 1, 2, 8), torch.ones(1, 1, 3, 8), torch.ones(1, 1, 3, 0)]
    for gradient in gradients(attention, inputs, device, dtype):
        close(gradient, 0)


def test_large_grid_backward(device, dtype):
    zeros = torch.zeros(65537, 1, 2, 8)
    close(gradients(attention, [zeros[:, :, :1], zeros, zeros], device, dtype)[2], 0.5)


def test_shared_gradient(device, dtype):
    x = torch.zeros(1, 2, dtype=dtype, device=device, requires_grad=True)
    grad = T([[1, 0]], dtype=dtype, device=device)
    (softmax(x) + x).backward(grad)
    close(x.grad.cpu(), [1.25, -0.25])
    close(grad.cpu(), [1, 0])
