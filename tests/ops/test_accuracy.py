"""Every path against float64, and our kernel in PyTorch against itself in ONNX Runtime."""

from functools import partial

import pytest
import torch

import onnx_ops
import te_softmax
from support import reference
from support.accuracy import check, expected
from support.paths import Path, as_tuple, runs_hopper_kernels
from support.problems import PROBLEMS
from support.training import random_like


@pytest.mark.parametrize("name", PROBLEMS)
def test_torch(name, dtype, device):
    problem = PROBLEMS[name]
    inputs = problem.inputs(dtype)
    check(
        as_tuple(Path("torch", device)(problem.function(te_softmax), *inputs)),
        *expected(problem, inputs, device),
    )


@pytest.mark.parametrize("name", PROBLEMS)
def test_ort_kernel_gives_torchs_bits(name, dtype, device):
    function, inputs = PROBLEMS[name].function(te_softmax), PROBLEMS[name].inputs(dtype)
    in_torch, in_ort = (
        as_tuple(Path(kind, device)(function, *inputs)) for kind in ("torch", "kernel")
    )
    for a, b in zip(in_torch, in_ort, strict=True):
        reference.assert_same_bits(a, b)


@pytest.mark.parametrize("name", PROBLEMS)
def test_without_our_kernels(name, dtype, device):
    problem = PROBLEMS[name]
    inputs = problem.inputs(dtype)
    wanted = expected(problem, inputs, device)
    for kind in ("standard", "fallback", "plain"):
        check(as_tuple(Path(kind, device)(problem.function(te_softmax), *inputs)), *wanted)


@pytest.mark.parametrize("name", [name for name, problem in PROBLEMS.items() if problem.learns])
def test_gradients(name, dtype, device):
    problem = PROBLEMS[name]
    inputs = [t.to(device) for t in problem.inputs(dtype)]
    incoming = random_like(problem.function(te_softmax)(*inputs))

    reference.assert_trains_accurately(
        problem.function(te_softmax), problem.function(reference), inputs, incoming
    )


@pytest.mark.gpu
@pytest.mark.parametrize("queries", [1, 130])
@pytest.mark.parametrize("size", range(8, 257, 8))
def test_every_tensor_core_head_size(size, queries, dtype):
    inputs = [torch.randn(2, 150, n, size, dtype=dtype, device="cuda") for n in (queries, 333, 333)]
    before = onnx_ops.kernel_launches()
    functions = (partial(module.attention, causal=True) for module in (te_softmax, reference))
    reference.assert_trains_accurately(*functions, inputs, torch.randn_like(inputs[0]))
    launched = {name for name, count in onnx_ops.kernel_launches().items() if count > before[name]}
    holds_wide_floats = (
        torch.cuda.get_device_properties().shared_memory_per_multiprocessor > 200_000
    )
    fits = dtype != torch.float32 or size <= 128 or holds_wide_floats
    if torch.cuda.get_device_capability() >= (8, 0) and fits:
        suffix = "_sm90" * runs_hopper_kernels()
        if suffix and dtype == torch.float32:
            suffix = "_float32_sm90" * (size <= 128 and queries > 64)
        forward = "cuda_attention_decode" if queries == 1 else "cuda_attention_prefill" + suffix
        assert launched == {forward, "cuda_attention_backward" + suffix}
