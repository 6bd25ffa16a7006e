"""What holds for any problem. `--seeds N` draws more of them."""

import torch

import reference
import te_softmax
from paths import Path, as_tuple
from random_problems import drawn, scattered
from test_accuracy import check, expected


def test_every_path_has_one_meaning(seed, device):
    problem, inputs = drawn(seed)
    function, wanted = problem.function(te_softmax), expected(problem, inputs, device)
    in_torch = as_tuple(Path("torch", device)(function, *scattered(inputs, seed)))
    check(in_torch, *wanted)
    for a, b in zip(in_torch, as_tuple(Path("kernel", device)(function, *inputs)), strict=True):
        reference.assert_same_bits(a, b)
    without = Path(("standard", "fallback")[seed // 5 % 2], device)
    check(as_tuple(without(function, *inputs)), *wanted)


def test_gradients_are_accurate_in_any_layout(seed, device):
    problem, inputs = drawn(seed + (seed % 5 == 3) * (10**6 - 1))  # a cache has no gradients
    function, inputs = problem.function(te_softmax), [t.to(device) for t in inputs]
    incoming = torch.randn_like(function(*inputs))
    *moved, moved_incoming = scattered([*inputs, incoming], seed)
    torch.use_deterministic_algorithms(True)
    try:
        dense = reference.differentiated(function, inputs, incoming)
        strided = reference.differentiated(function, moved, moved_incoming)
    finally:
        torch.use_deterministic_algorithms(False)
    for a, b in zip(dense, strided, strict=True):
        reference.assert_same_bits(a, b)
    reference.assert_trains_accurately(function, problem.function(reference), inputs, incoming)
