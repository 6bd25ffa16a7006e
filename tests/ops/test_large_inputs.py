"""Tensors past the limits of a grid, of a 32-bit index and of a thread block's registers."""

import pytest
import torch

import te_softmax
from support import reference
from support.cases import (
    close,
    in_fp32_and_fp16,
    typed,
    values,
)
from support.paths import export, open_session, run_bound
from te_softmax import attention, softmax


@in_fp32_and_fp16
def test_large_grid(path, dtype):
    v = values(1, 3).repeat(65537, 1, 1, 1)
    v[-1] = values(5, 7)
    out = path(attention, *typed([torch.zeros(65537, 1, 1, 8), torch.zeros_like(v), v], dtype))
    close(out[:-1], 2)
    close(out[-1], 6)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["torch", "kernel"])
def test_large_index(kind):
    x = torch.zeros(2097153, 1024, dtype=torch.float16, device="cuda")
    x[-1, -1] = 30
    if kind == "torch":
        out = softmax(x)
    else:
        out = torch.empty_like(x)
        model = export(softmax, [x[:2].cpu()], fused=True, dynamic=[{0: "rows"}])
        run_bound(open_session(model, "cuda", library=True), [x], [out])
    close(out[0].cpu(), 1 / 1024)
    close(out[-1, -1].cpu(), 1)


@pytest.mark.gpu
@pytest.mark.parametrize(("queries", "size"), [(1, 128), (32, 128), (1, 127)])
def test_large_index_attention(queries, size):
    v = torch.zeros(16385, 1, 1025, size, dtype=torch.float16, device="cuda")
    assert v[:-1].numel() > 2**31 * 127 / 128
    v[-1] = 3
    out = attention(v.new_zeros(16385, 1, queries, size), v.detach(), v.requires_grad_())
    close(out[-1].detach().cpu(), 3)
    assert not out[:-1].any()
    (grad,) = torch.autograd.grad(out, v, out.detach())
    close(grad[-1].cpu(), 3 * queries / 1025)
    assert not grad[:-1].any()


@pytest.mark.gpu
def test_packed_sequence_too_long_for_registers(dtype):
    lengths = torch.tensor([3, 16411, 9], device="cuda")
    scores = torch.randn(int((lengths**2).sum()), dtype=dtype, device="cuda", requires_grad=True)
    out = te_softmax.packed_softmax(scores, lengths, 1)
    (grad,) = torch.autograd.grad(out, scores, scores.detach())
    rows = [t.detach()[9:-81].view(16411, 16411)[::1000] for t in (scores, out, grad)]
    for actual, index in ((rows[1], 0), (rows[2], 1)):
        results = []
        for x in (rows[0].clone().requires_grad_(), rows[0].double().requires_grad_()):
            y = x.softmax(-1)
            results.append((y.detach(), torch.autograd.grad(y, x, x.detach())[0])[index])
        reference.assert_accurate(actual, *results, factor=2 + index)
    torch.testing.assert_close(out[-81:].view(9, 9), scores[-81:].view(9, 9).softmax(-1))


@pytest.mark.gpu
def test_two_wide_sequences_meet_in_one_range():
    lengths = torch.tensor([18001, 2, 18011], device="cuda")
    scores = torch.randn(int((lengths**2).sum()), dtype=torch.float16, device="cuda")
    out = te_softmax.packed_softmax(scores, lengths, 1)
    sizes = (lengths**2).tolist()
    for x, y, n in zip(scores.split(sizes), out.split(sizes), lengths.tolist(), strict=True):
        torch.testing.assert_close(y.view(n, n), x.view(n, n).softmax(-1))
