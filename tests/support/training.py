"""What the tests of attention's backward pass and dropout share."""

import torch

import te_softmax
from support.problems import PROBLEMS
from support.variants import VARIANTS


def random_like(results):
    if torch.is_tensor(results):
        return torch.randn_like(results)
    return tuple(map(torch.randn_like, results))


def attention_problem(name, device, dtype):
    """The problem, its inputs and a gradient for its output."""
    problem = VARIANTS.get(name) or PROBLEMS[f"attention-{name}"]
    inputs = [t.to(device) for t in problem.inputs(dtype)]
    return problem, inputs, random_like(problem.function(te_softmax)(*inputs))


def seeded(function, seed=5):
    def call(*inputs):
        torch.manual_seed(seed)
        return function(*inputs)

    return call
