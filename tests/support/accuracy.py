"""Holds a problem's outputs against plain PyTorch's and the true ones."""

import torch

from support import reference
from support.paths import as_tuple


def expected(problem, inputs, device):
    """Plain PyTorch's outputs, and the true ones."""
    function = problem.function(reference)
    copies = [t.to(device, copy=True) for t in inputs]
    return as_tuple(function(*copies)), as_tuple(function(*reference.in_float64(copies)))


def check(outputs, plain, truth, caches=2):
    """The outputs are the result, any log-sum-exp, and any caches."""
    results = len(outputs) - caches * (len(outputs) > 2)
    for index in range(results):
        reference.assert_accurate(outputs[index], plain[index], truth[index])
    for cache, wanted in zip(outputs[results:], plain[results:], strict=True):
        torch.testing.assert_close(cache, wanted.cpu(), rtol=0, atol=0, equal_nan=True)
