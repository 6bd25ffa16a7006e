"""The operators under `torch.compile` and `torch.export`."""

import io

import pytest
import torch

import te_softmax
from support.paths import Wrapped, as_tuple
from support.problems import EXTRAS, FEW_PROBLEMS, PROBLEMS, PagedAttention, function_and_inputs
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


def test_compile_with_dynamic_shapes_sinks_and_the_lse(device):
    torch.compiler.reset()

    def block(x, sinks, slopes):
        options = {"sinks": sinks, "alibi_slopes": slopes, "invariant": True, "return_lse": True}
        return te_softmax.attention(x, x[:, :2], x[:, 2:], causal=True, **options)

    compiled = torch.compile(block, fullgraph=True, dynamic=True, backend="aot_eager")
    for batch, length in [(3, 9), (5, 30)]:
        x = torch.randn(batch, 4, length, 8, device=device, requires_grad=True)
        sinks, slopes = torch.randn(4, device=device).requires_grad_(), torch.rand(4, device=device)
        with torch.compiler.set_stance("default" if batch == 3 else "fail_on_recompile"):
            results = [run(x, sinks, slopes) for run in (compiled, block)]
        gradients = [torch.autograd.grad(o.sum() + lse.sum(), (x, sinks)) for o, lse in results]
        assert_same_results(*results)
        torch.testing.assert_close(*gradients)


def test_compile_paged_attention_with_dynamic_shapes(device):
    torch.compiler.reset()
    for count in (5, 7):
        sequences = [(30 * n, n + 2) for n in range(count)]
        problem = PagedAttention(4, 2, 64, sequences=sequences, **EXTRAS)
        inputs = [t.to(device) for t in problem.inputs(torch.float32)]
        if count == 5:
            function = problem.function(te_softmax)
            compiled = torch.compile(function, fullgraph=True, dynamic=True)
        with torch.compiler.set_stance("default" if count == 5 else "fail_on_recompile"):
            results = [run(*(t.clone() for t in inputs)) for run in (compiled, function)]
        assert_same_results(*results)


@pytest.mark.parametrize("name", ["attention-extras", "attention-paged-extras"])
def test_a_program_is_saved_and_loaded(name):
    function, inputs = function_and_inputs(name, "cpu")
    file = io.BytesIO()
    torch.export.save(
        torch.export.export(Wrapped(function), tuple(t.clone() for t in inputs)), file
    )
    loaded = torch.export.load(io.BytesIO(file.getvalue())).module()
    assert_same_results(loaded(*(t.clone() for t in inputs)), function(*inputs))


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("name", FEW_PROBLEMS)
def test_torch_export(name, strict, device):
    function, inputs = function_and_inputs(name, device)
    program = torch.export.export(
        Wrapped(function), tuple(t.clone() for t in inputs), strict=strict
    )
    assert "te_softmax_ops" in str(program.graph)
    assert_same_results(program.module()(*(t.clone() for t in inputs)), function(*inputs))
