"""The kernels for older hardware, tested on newer: other tests run again under a switch."""

import os
import subprocess
import sys

import pytest

import onnx_ops
from support import ROOT
from support.paths import runs_hopper_kernels

PYTEST = ("-m", "pytest", "-qx", "-p", "no:cacheprovider")
# A file of this folder: which of its GPU tests run again, as for -k. "test" matches them all.
ON_SM_80 = {
    "test_accuracy.py": "attention and (test_torch or gradients) or tensor_core_head_size",
    "test_attention_backward.py": "test",
    "test_attention_dropout.py": "test",
    "test_backward_edge_cases.py": "test",
    "test_decode.py": "test",
    "test_determinism.py": "test",
    "test_float32.py": "test",
    "test_forward_edge_cases.py": "torch-cuda",
    "test_invariance.py": "not fp16",
    "test_kv_cache.py": "torch-cuda",
    "test_large_inputs.py": "torch-cuda",
    "test_layers.py": "not fp16 and not bad",
    "test_pages.py": "not fp16",
    "test_quantised_pages.py": "every_path and not fp16",
    "test_stacked_attention.py": "not fp16",
    "test_variants.py": "not fp16",
}
PARTS = 10


def run_python(*arguments, **environment):
    return subprocess.run(
        [sys.executable, *arguments],
        env=os.environ | environment,
        cwd=ROOT,
        capture_output=True,
        text=True,
    )


def sm_80_selection():
    chosen = " or ".join(f"{file} and ({tests})" for file, tests in ON_SM_80.items())
    return ["-m", "gpu", "-k", chosen, *(f"tests/ops/{file}" for file in ON_SM_80)]


@pytest.mark.long
@pytest.mark.parametrize("isa", ["baseline", "avx2"])
def test_narrower_instruction_sets(isa):
    widest = onnx_ops.native.cpu_instructions()
    if widest in (isa, "baseline"):
        pytest.skip(f"the other tests already run {widest}")
    tests = [f"tests/ops/test_accuracy.py::{name}" for name in ("test_torch", "test_gradients")]
    tests += ["tests/ops/test_invariance.py::test_left_padding_in_a_cache"]
    result = run_python(*PYTEST, "-m", "not gpu", *tests, TE_SOFTMAX_CPU_ISA=isa)
    assert result.returncode == 0, result.stdout[-3000:]


@pytest.mark.gpu
@pytest.mark.long
@pytest.mark.parametrize("part", range(1, PARTS + 1))
def test_sm_80_kernels_on_hopper(part):
    if not runs_hopper_kernels():
        pytest.skip("the other tests already run them")
    arguments = [*PYTEST, *sm_80_selection(), f"--part={part}/{PARTS}"]
    result = run_python(*arguments, TE_SOFTMAX_CUDA_ISA="sm_80")
    assert result.returncode == 0 and " passed" in result.stdout, result.stdout[-3000:]


@pytest.mark.gpu
def test_unknown_switch_is_refused():
    program = "from onnx_ops import native; native.cuda_device()"
    result = run_python("-c", program, TE_SOFTMAX_CUDA_ISA="sm_70")
    assert "TE_SOFTMAX_CUDA_ISA is 'sm_70'; expected sm_80" in result.stderr
