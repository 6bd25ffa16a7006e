"""The operators under `torch.compile` and `torch.export`."""

import pytest
import torch

import te_softmax
from support.paths import Wrapped, as_tuple
from support.problems import FEW_PROBLEMS, PROBLEMS, function_and_inputs
from support.reference import assert_same_results


@pytest.mark.parametrize("name", FEW_PROBLEMS)
def test_compile(name, device):
    torch.compiler.reset()
    function, inputs = function_and_inputs(name, device)
    trains = PROBLEMS[name].operator != "cached_attention"
    results = []
    for run in (function, torch.compile(function, fullgraph=True)):
        copies = [t.clone().requires_grad_(trains and t.is_floating_point()) for t in inputs]
        out = as_tuple(run(*copies))[0]
        grads = (
            torch.autograd.grad(out.square().sum(), [t for t in copies if t.requires_grad])
            if trains
            else ()
        )
        results.append((out, *copies, *grads))
    torch.testing.assert_close(*results, equal_nan=True)


def test_compile_with_dynamic_shapes_and_dropout(device):
    torch.compiler.reset()

    @torch.compile(fullgraph=True, dynamic=True)
    def block(x):
        x = x.transpose(1, 2)
        return te_softmax.attention(x, x, x, causal=True), te_softmax.softmax(x, dropout_p=0.5)

    for batch, length in [(2, 9), (5, 30)]:
        x = torch.randn(batch, length, 3, 8, device=device)
        with torch.compiler.set_stance("default" if batch == 2 else "fail_on_recompile"):
            attended, dropped = block(x)
        x = x.transpose(1, 2)
        assert_same_results(attended, te_softmax.attention(x, x, x, causal=True))
        torch.testing.assert_close(dropped, x.softmax(-1) * 2 * (dropped != 0))
        assert 0.3 < (dropped == 0).float().mean() < 0.7


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("name", FEW_PROBLEMS)
def test_torch_export(name, strict, device):
    function, inputs = function_and_inputs(name, device)
    program = torch.export.export(
        Wrapped(function), tuple(t.clone() for t in inputs), strict=strict
    )
    assert "te_softmax_ops" in str(program.graph)
    assert_same_results(program.module()(*(t.clone() for t in inputs)), function(*inputs))
