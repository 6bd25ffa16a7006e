"""What the tests of attention's backward pass and dropout share."""

import torch

import te_softmax
from support.problems import PROBLEMS


def attention_problem(name, device, dtype):
    """The problem, its inputs and a gradient for its output."""
    problem = PROBLEMS[f"attention-{name}"]
    inputs = [t.to(device) for t in problem.inputs(dtype)]
    return problem, inputs, torch.randn_like(problem.function(te_softmax)(*inputs))


def seeded(function, seed=5):
    def call(*inputs):
        torch.manual_seed(seed)
        return function(*inputs)

    return call
