"""Every kernel on tensors that end where their memory does, for `scripts/sanitize` to watch.

Only our kernels run on the device, and every result is read back, so one left unwritten shows.
"""

import random

import pytest
import torch

import te_softmax
from support.paths import as_tuple
from support.problems import PROBLEMS as COMMON
from support.problems import Attention, CachedAttention, PackedAttention, PackedSoftmax

PROBLEMS = COMMON | {
    "attention-rings-wrap": Attention(140, 2, 1, 20, 70, 72),
    "attention-cut-items": CachedAttention(
        60, 6, 3, 2, 1300, 64, lengths=(1290, *range(0, 590, 10))
    ),
}
RAGGED = (CachedAttention, PackedAttention, PackedSoftmax)
GARBAGE = [0, 1, -1, 7, 200, -(2**31), 2**31 - 1, 2**32 + 3, 2**63 - 1, -(2**63)]


def results(function, inputs, device):
    """The outputs, then any gradients, on the host."""
    inputs = [t.to(device, copy=True) for t in inputs]
    learned = [t.requires_grad_() for t in inputs if t.is_floating_point() and function.learns]
    outputs = as_tuple(function(*inputs))
    incoming = torch.linspace(-1, 1, outputs[0].numel()).view(outputs[0].shape).to(outputs[0])
    gradients = torch.autograd.grad(outputs, learned, incoming) if learned else ()
    return [t.detach().cpu() for t in (*outputs, *gradients)]


def function_of(problem, **more):
    function = problem.function(te_softmax, **more)
    function.learns = problem.operator != "cached_attention"
    return function


@pytest.mark.parametrize("name", PROBLEMS)
def test_whole_results(name, dtype, device):
    problem = PROBLEMS[name]
    inputs = problem.inputs(dtype)
    cached = problem.operator == "cached_attention"
    for more in [{}] if cached else [{}, {"dropout_p": 0.25}]:
        out, *rest = results(function_of(problem, **more), inputs, device)
        assert all(t.isfinite().all() for t in ([out] if cached else [out, *rest]))


@pytest.mark.parametrize(
    "name", [name for name, p in PROBLEMS.items() if isinstance(p, RAGGED) and p.batch < 50]
)
def test_any_lengths_and_offsets_leave_the_device_usable(name, dtype, device):
    function, inputs = function_of(PROBLEMS[name]), PROBLEMS[name].inputs(dtype)
    before, draw = results(function, inputs, device)[0], random.Random(name)

    def spoiled(t):
        if t.dim() != 1 or t.dtype not in (torch.int32, torch.int64):
            return t
        values = [draw.choice([n, n + 1, draw.choice(GARBAGE)]) for n in t.tolist()]
        return torch.tensor(values).to(t.dtype)

    for _ in range(3):
        try:
            results(function, [spoiled(t) for t in inputs], device)
        except ValueError:
            assert device == "cpu"
    assert torch.equal(results(function, inputs, device)[0], before)
