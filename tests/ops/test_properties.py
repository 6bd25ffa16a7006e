"""What holds for any problem. `--seeds N` draws more of them."""

import random

import onnx
import pytest
import torch

import te_softmax
from support import reference
from support.accuracy import check, expected
from support.paths import Path, as_tuple, export, open_session
from support.random_problems import drawn, scattered
from support.training import random_like

HAVE_OFFSETS = ("packed_attention", "paged_attention")


def test_every_path_has_one_meaning(seed, device):
    problem, inputs = drawn(seed)
    function, wanted = problem.function(te_softmax), expected(problem, inputs, device)
    in_torch = as_tuple(Path("torch", device)(function, *scattered(inputs, seed)))
    check(in_torch, *wanted)
    for a, b in zip(in_torch, as_tuple(Path("kernel", device)(function, *inputs)), strict=True):
        reference.assert_same_bits(a, b)
    unasked = {"invariant": False} if "invariant" in problem.options else {}  # needs our kernels
    without = Path(("standard", "fallback")[seed // 6 % 2], device)
    check(as_tuple(without(problem.function(te_softmax, **unasked), *inputs)), *wanted)


def test_gradients_are_accurate_in_any_layout(seed, device):
    problem, inputs = drawn(seed, learns=True)
    function, inputs = problem.function(te_softmax), [t.to(device) for t in inputs]
    incoming = random_like(function(*inputs))
    moved, moved_incoming = scattered(inputs, seed), scattered(as_tuple(incoming), seed + 1)
    if torch.is_tensor(incoming):
        (moved_incoming,) = moved_incoming
    torch.use_deterministic_algorithms(True)
    try:
        dense = reference.differentiated(function, inputs, incoming)
        strided = reference.differentiated(function, moved, moved_incoming)
    finally:
        torch.use_deterministic_algorithms(False)
    for a, b in zip(dense, strided, strict=True):
        reference.assert_same_bits(a, b)
    reference.assert_trains_accurately(function, problem.function(reference), inputs, incoming)


def reshaped(inputs, draw):
    """One size changes wherever it appears, or one tensor changes alone."""
    shapes = [list(t.shape) for t in inputs]
    shape = draw.choice(shapes)
    axis, new = draw.randrange(len(shape)), draw.choice([0, 0, 1, 2, 9])
    match draw.randrange(5):
        case 0:
            shape[axis] = new
        case 1:
            shape.insert(axis, new)
        case 2:
            del shape[axis]
        case _:
            shapes = [[new if n == shape[axis] else n for n in other] for other in shapes]
    return [
        t if list(t.shape) == shape else t.new_ones(shape)
        for t, shape in zip(inputs, shapes, strict=True)
    ]


def test_any_shapes_are_refused_or_served_alike(seed, device):
    problem, inputs = drawn(seed)
    inputs = [t.half() if t.dtype == torch.bfloat16 else t for t in inputs]  # NumPy has none
    function, draw = problem.function(te_softmax), random.Random(seed)
    model = onnx.load_from_string(export(function, inputs, fused=True))
    for value in (*model.graph.input, *model.graph.output, *model.graph.value_info):
        value.type.tensor_type.ClearField("shape")
    session = open_session(model.SerializeToString(), device, library=True)
    for changed in [*(reshaped(inputs, draw) for _ in range(6)), inputs]:
        feeds = {f"x{i}": t.numpy() for i, t in enumerate(changed)}
        try:
            wanted = as_tuple(Path("torch", device)(function, *changed))
        except ValueError:
            assert changed is not inputs
            with pytest.raises(Exception, match=r"INVALID_ARGUMENT.*Status Message"):
                session.run(None, feeds)
            continue
        actual = tuple(map(torch.from_numpy, session.run(None, feeds)))
        # On CUDA, bad offsets give unspecified values.
        same = 1 if device == "cpu" or problem.operator not in HAVE_OFFSETS else 0
        assert [t.shape for t in actual] == [t.shape for t in wanted]
        torch.testing.assert_close(actual[:same], wanted[:same], rtol=0, atol=0, equal_nan=True)
