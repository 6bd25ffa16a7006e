"""Every path against float64, and our kernel in PyTorch against itself in ONNX Runtime."""

import os
import subprocess
import sys
from functools import partial

import pytest
import torch

import onnx_ops
import te_softmax
from support import reference
from support.paths import Path, as_tuple, runs_hopper_kernels
from support.problems import PROBLEMS, SOFTMAX


def expected(problem, inputs, device):
    """Plain PyTorch's outputs, and the true ones."""
    function = problem.function(reference)
    copies = [t.to(device, copy=True) for t in inputs]
    return as_tuple(function(*copies)), as_tuple(function(*reference.in_float64(copies)))


def check(outputs, plain, truth):
    reference.assert_accurate(outputs[0], plain[0], truth[0])
    for cache, wanted in zip(outputs[1:], plain[1:], strict=True):
        torch.testing.assert_close(cache, wanted.cpu(), rtol=0, atol=0, equal_nan=True)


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


@pytest.mark.parametrize(
    "name", [name for name, p in PROBLEMS.items() if p.operator != "cached_attention"]
)
def test_gradients(name, dtype, device):
    problem = PROBLEMS[name]
    inputs = [t.to(device) for t in problem.inputs(dtype)]
    incoming = torch.randn_like(problem.function(te_softmax)(*inputs))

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
        assert launched == {forward, "cuda_attention_backward" + suffix * (size <= 128)}


@pytest.mark.gpu
def test_packed_sequence_too_long_for_registers(dtype):
    lengths = torch.tensor([3, 16411, 9], device="cuda")
    scores = torch.randn(int((lengths**2).sum()), dtype=dtype, device="cuda", requires_grad=True)
    out = te_softmax.packed_softmax(scores, lengths, 1)
    (grad,) = torch.autograd.grad(out, scores, scores.detach())
    rows = [t.detach()[9:-81].view(16411, 16411)[::1000] for t in (scores, out, grad)]
    for actual, index in ((rows[1], 0), (rows[2], 1)):
        results = []
        for x in (rows[0].clone().requires_grad_(), rows[0].double().requires_grad_()):
            y = x.softmax(-1)
            results.append((y.detach(), torch.autograd.grad(y, x, x.detach())[0])[index])
        reference.assert_accurate(actual, *results, factor=2 + index)
    torch.testing.assert_close(out[-81:].view(9, 9), scores[-81:].view(9, 9).softmax(-1))


@pytest.mark.gpu
def test_two_wide_sequences_meet_in_one_share():
    lengths = torch.tensor([18001, 2, 18011], device="cuda")
    scores = torch.randn(int((lengths**2).sum()), dtype=torch.float16, device="cuda")
    out = te_softmax.packed_softmax(scores, lengths, 1)
    sizes = (lengths**2).tolist()
    for x, y, n in zip(scores.split(sizes), out.split(sizes), lengths.tolist(), strict=True):
        torch.testing.assert_close(y.view(n, n), x.view(n, n).softmax(-1))


@pytest.mark.parametrize("name", SOFTMAX)
def test_threads_do_not_change_the_bits(name):
    function, inputs = SOFTMAX[name].function(te_softmax), SOFTMAX[name].inputs(torch.float32)
    threads, threaded = torch.get_num_threads(), function(*inputs)
    torch.set_num_threads(1)
    try:
        reference.assert_same_bits(function(*inputs), threaded)
    finally:
        torch.set_num_threads(threads)


@pytest.mark.parametrize("isa", ["baseline", "avx2"])
def test_narrower_instruction_sets(isa):
    widest = onnx_ops.native.cpu_instructions()
    if widest in (isa, "baseline"):
        pytest.skip(f"the other tests already run {widest}")
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "-m", "not gpu"]
    command += [f"{__file__}::test_torch", f"{__file__}::test_gradients"]
    result = subprocess.run(
        command, env={**os.environ, "TE_SOFTMAX_CPU_ISA": isa}, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout[-3000:]
