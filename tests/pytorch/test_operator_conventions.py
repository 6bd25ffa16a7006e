"""The operators keep PyTorch's conventions for autocast, layouts, inputs and gradients."""

import pytest
import torch

import te_softmax
from support.cases import taking
from support.paths import Path, Wrapped, as_tuple
from support.problems import FEW_PROBLEMS, PROBLEMS, function_and_inputs
from support.reference import assert_same_results


def test_autocast(device):
    q, caches = (
        torch.randn(1, 2, 3, 8, device=device),
        torch.zeros(2, 1, 2, 4, 8, device=device).bfloat16(),
    )
    low, lengths = q.bfloat16(), torch.tensor([0], device=device)
    with torch.autocast(device, torch.bfloat16):
        mixed = te_softmax.attention(q, low, q)
        offsets = torch.tensor([0, 2], device=device)
        assert te_softmax.packed_attention(q[0], q[0], q[0], offsets).dtype == torch.bfloat16
        assert te_softmax.cached_attention(q, q, q, *caches, lengths).dtype == torch.bfloat16
        assert [te_softmax.softmax(t).dtype for t in (q, low)] == [torch.float32, torch.bfloat16]
    assert_same_results(mixed, te_softmax.attention(low, low, low))
    assert_same_results(caches[0, :, :, :3], low)


def test_output_is_laid_out_like_q(device):
    q = torch.randn(2, 5, 3, 8, device=device).transpose(1, 2)
    assert te_softmax.attention(q, q, q).transpose(1, 2).is_contiguous()
    assert te_softmax.attention(q.contiguous(), q, q).is_contiguous()


@pytest.mark.parametrize("name", FEW_PROBLEMS)
def test_inputs_are_left_alone_and_a_repeat_changes_nothing(name, device, dtype):
    function, inputs = function_and_inputs(name, device, dtype)
    before, first = [t.clone() for t in inputs], [t.clone() for t in as_tuple(function(*inputs))]
    with torch.inference_mode():
        assert_same_results(function(*(t.clone() for t in inputs)), tuple(first))
    caches = (3, 4) if PROBLEMS[name].operator == "cached_attention" else ()
    for index in set(range(len(inputs))) - set(caches):
        assert_same_results(inputs[index], before[index])


def test_cached_attention_has_no_gradient():
    q, caches = (
        torch.randn(1, 1, 2, 8, requires_grad=True),
        [torch.zeros(1, 1, 4, 8) for _ in range(2)],
    )
    out = te_softmax.cached_attention(q, q, q, *caches, torch.tensor([0]))
    assert not caches[0].requires_grad
    with pytest.raises(RuntimeError, match="inference only"):
        out.sum().backward()


def test_paged_attention_has_no_gradient():
    function, inputs = function_and_inputs("attention-paged-extras", "cpu")
    inputs[-2].requires_grad_()  # the sinks
    for result in function(*inputs)[:2]:
        with pytest.raises(RuntimeError, match="inference only"):
            result.sum().backward()


def test_slopes_cannot_learn():
    x, slopes = torch.randn(1, 2, 3, 8), torch.nn.Parameter(torch.rand(2))
    with pytest.raises(ValueError, match="alibi_slopes requires grad"):
        te_softmax.attention(x, x, x, alibi_slopes=slopes)
    with torch.no_grad():
        out = te_softmax.attention(x, x, x, alibi_slopes=slopes)
        program = torch.export.export(
            Wrapped(taking(te_softmax.attention, "alibi_slopes")), (x, x, x, slopes)
        )
    assert_same_results(out, te_softmax.attention(x, x, x, alibi_slopes=slopes.detach()))
    with pytest.raises(ValueError, match="alibi_slopes requires grad"):
        program.module()(x, x, x, slopes).sum().backward()


def test_plain_pytorch_says_that_it_is_not_invariant():
    x = torch.randn(1, 2, 3, 8)
    with pytest.warns(UserWarning, match="cannot keep invariant=True") as said:
        Path("plain", "cpu")(lambda x: te_softmax.attention(x, x, x, invariant=True), x)
    assert said[0].filename == __file__


@pytest.mark.parametrize("function", [te_softmax.softmax, lambda x: te_softmax.attention(x, x, x)])
def test_second_derivative_is_refused(function):
    x = torch.randn(1, 1, 2, 3, requires_grad=True)
    (grad,) = torch.autograd.grad(function(x).square().sum(), x, create_graph=True)
    with pytest.raises(NotImplementedError, match="second derivatives"):
        grad.sum().backward()
