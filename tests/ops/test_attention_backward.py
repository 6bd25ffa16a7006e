"""What attention's backward pass reads, writes and allocates."""

import subprocess
import sys

import pytest
import torch

import te_softmax
from support import reference
from support.training import attention_problem
from te_softmax import attention


@pytest.mark.parametrize("name", ["everything", "packed-cross"])
def test_strides_and_inputs_left_alone(name, device, dtype):
    problem, inputs, incoming = attention_problem(name, device, dtype)
    function, before = problem.function(te_softmax), [t.clone() for t in (*inputs, incoming)]
    wanted = reference.differentiated(function, inputs, incoming)
    reference.assert_same_results([*inputs, incoming], before)
    for layout in (
        lambda t: t.mT.contiguous().mT,
        lambda t: t.transpose(1, 2).contiguous().transpose(1, 2),
    ):
        *qkv, strided = map(layout, (*inputs[:3], incoming))
        reference.assert_same_results(
            reference.differentiated(function, [*qkv, *inputs[3:]], strided)[:4], wanted[:4]
        )


@pytest.mark.parametrize("queries", [3, 140])
def test_hidden_tiles_are_not_read(queries, device, dtype):
    """A NaN value that was multiplied by its weight of 0 would show."""
    q, incoming = torch.randn(2, 1, 1, queries, 16, device=device).to(dtype)
    k, v = torch.randn(2, 1, 1, 1152, 16, device=device).to(dtype)
    hidden = (torch.arange(1152, device=device) // 384 == 1)[:, None]
    if queries == 3:  # The decode kernel reads its first tiles before it has the mask.
        q, incoming = (t.expand(600, 1, -1, -1) for t in (q, incoming))
        k, v = (t.expand(600, 1, -1, -1) for t in (k, v))
    spoilt = [t.masked_fill(hidden, torch.nan) for t in (k, v)]
    results = [
        reference.differentiated(attention, [q, *kv, ~hidden.T], incoming)
        for kv in ((k, v), spoilt)
    ]
    torch.testing.assert_close(*results, rtol=0, atol=0)


PEAK = """
import resource, sys, torch, te_softmax
def peak(length):
    q, k, v = (torch.randn(1, 1, length, 8, requires_grad=True) for _ in range(3))
    bias = torch.randn(length, requires_grad=True)
    te_softmax.attention(q, k, v, bias=bias, causal=True, dropout_p=0.1).sum().backward()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
print(-peak(256) + peak(12000))
"""


def test_memory_is_linear_on_the_cpu():
    growth = int(subprocess.check_output([sys.executable, "-c", PEAK]))
    assert growth < 12000**2 / 8  # less than one bit per score


@pytest.mark.gpu
def test_memory_is_linear_on_cuda(dtype):
    def peak(length):
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        q, k, v = torch.randn(3, 1, 4, length, 64, device="cuda", dtype=dtype, requires_grad=True)
        bias = torch.randn(length, device="cuda", requires_grad=True)
        attention(q, k, v, bias > -2, bias=bias, causal=True, dropout_p=0.1).sum().backward()
        return torch.cuda.max_memory_allocated() - before

    assert peak(8192) <= 9 * peak(1024)
