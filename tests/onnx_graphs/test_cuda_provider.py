"""Finding out whether ONNX Runtime's CUDA provider runs, and opening it without a word."""

import importlib.metadata
import os
import subprocess
import sys
import types

import numpy as np
import onnx.parser
import onnxruntime as ort
import pytest

import onnx_ops
from onnx_ops.generation.workspace import Workspace
from onnx_ops.runtime import cuda_driver, cuda_provider, devices, native

MODEL = onnx.parser.parse_model(
    '<ir_version: 8, opset_import: ["" : 15]> g (float[2] x) => (float[2] y) { y = Abs(x) }'
).SerializeToString()
NO_CODE = (
    "Non-zero status code returned while running Neg node. CUDA error "
    "cudaErrorNoKernelImageForDevice:no kernel image is available for execution on the device"
)
CUDA_12 = (
    "nvidia-cublas-cu12 nvidia-cuda-nvrtc-cu12 nvidia-cuda-runtime-cu12 nvidia-cufft-cu12 "
    "nvidia-curand-cu12"
)
CUDA_13 = (
    "nvidia-cublas~=13.0 nvidia-cuda-nvrtc~=13.0 nvidia-cuda-runtime~=13.0 nvidia-cufft~=12.0 "
    "nvidia-curand~=10.0"
)


@pytest.fixture
def machine(monkeypatch):
    """A mock of a machine with GPUs, which notes those that are used."""
    machine = types.SimpleNamespace(
        gpu="NVIDIA H100 (sm_90)",
        packages={"nvidia-cudnn-cu13"},
        missing=[],
        run_error=None,
        used=set(),
        runs=0,
    )

    def name(index=0):
        machine.used.add(index)
        return machine.gpu

    def preload():
        for library in machine.missing:
            print(f"Failed to load {library}: {library}: cannot open shared object file")
        machine.is_loaded = not machine.missing

    def allocate(shape, dtype, kind, index):
        if not machine.is_loaded:
            raise RuntimeError("CUDA Provider not available, can't get interface for it")
        machine.used.add(index)

    class Session(ort.InferenceSession):
        def __init__(self, model, options, providers, **keywords):
            super().__init__(model, options, providers=[devices.CPU_PROVIDER], **keywords)
            self.asked = [p if isinstance(p, str) else p[0] for p in providers]
            if self.asked[0] == devices.CUDA_PROVIDER:
                machine.used.add(int(providers[0][1].get("device_id", 0)))

        def get_providers(self):
            return self.asked

        def run(self, *arguments):
            machine.runs += 1
            if machine.run_error:
                raise RuntimeError(machine.run_error)
            return super().run(*arguments)

    providers = [devices.CUDA_PROVIDER, devices.CPU_PROVIDER]
    exists, installed = os.path.exists, importlib.metadata.distributions
    native.library_path()
    monkeypatch.setattr(os.path, "exists", lambda path: path == "/dev/nvidiactl" or exists(path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(native, "cuda_device", name)
    monkeypatch.setattr(cuda_driver, "gpu_count", lambda: 2)
    monkeypatch.setattr(ort, "get_available_providers", lambda: providers)
    monkeypatch.setattr(ort, "preload_dlls", preload)
    monkeypatch.setattr(ort, "InferenceSession", Session)
    monkeypatch.setattr(ort.OrtValue, "ortvalue_from_shape_and_type", allocate)
    monkeypatch.setattr(
        importlib.metadata,
        "distributions",
        lambda **by: machine.packages & {by["name"]} if "cudnn" in str(by) else installed(**by),
    )
    caches = cuda_provider._probe, cuda_provider._load_libraries
    for cache in caches:
        cache.cache_clear()
    yield machine
    for cache in caches:
        cache.cache_clear()


@pytest.mark.parametrize(
    ("gpu", "advice"),
    [
        ("NVIDIA B200 (sm_100)", "onnxruntime-gpu==1.27.0"),
        ("NVIDIA B300 (sm_103)", f"onnxruntime-gpu==1.26.0 {CUDA_12}"),
    ],
)
def test_a_gpu_that_the_wheel_has_no_code_for(gpu, advice, machine):
    machine.gpu, machine.run_error = gpu, NO_CODE
    with pytest.raises(RuntimeError) as refusal:
        onnx_ops.session(MODEL, device="cuda")
    assert f"has no code for {gpu}; run `pip install {advice}`" in str(refusal.value)
    with pytest.warns(UserWarning, match="running on the CPU.*has no code for"):
        assert onnx_ops.session(MODEL).get_providers() == [devices.CPU_PROVIDER]


@pytest.mark.parametrize(
    ("built_for", "cudnn", "advice"),
    [
        ("12.2", "nvidia-cudnn-cu13", CUDA_12),
        ("12.2", None, f"{CUDA_12} nvidia-cudnn-cu12~=9.0"),
        ("13.0", "nvidia-cudnn-cu12", CUDA_13),
        ("13.0", None, f"{CUDA_13} nvidia-cudnn-cu13~=9.0"),
    ],
)
def test_missing_libraries_are_named_and_torchs_cudnn_is_kept(
    built_for, cudnn, advice, machine, monkeypatch
):
    monkeypatch.setattr(ort, "cuda_version", built_for)
    machine.packages, machine.missing = {cudnn}, [f"libcublas.so.{built_for[:2]}"]
    assert devices.cuda_problem().endswith(
        f"for CUDA {built_for[:2]}, and cannot load {machine.missing[0]}; "
        f"run `pip install {advice}`"
    )


def test_libraries_are_loaded_though_torch_is_imported(machine):
    assert "torch" in sys.modules
    assert devices.cuda_problem() is None and machine.is_loaded


def test_a_gpu_that_the_driver_lacks_is_not_tried(machine):
    assert "the NVIDIA driver shows 2 GPUs" in cuda_provider.problem(2)
    assert not machine.used


def test_only_a_success_is_remembered(machine):
    machine.run_error = "CUDA failure 2:\nout of memory"
    assert "fails on GPU 0 (CUDA failure 2: out of memory)" in devices.cuda_problem()
    machine.run_error = None
    assert devices.cuda_problem() is None and devices.cuda_problem() is None
    assert machine.runs == 2


@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize(
    ("device", "settings"),
    [("cuda:1", None), *((device, {"device_id": "1"}) for device in (None, "cuda", "cuda:0"))],
)
def test_only_the_gpu_that_was_asked_for_is_used(device, settings, fused, machine):
    onnx_ops.session(MODEL, device=device, fused=fused, provider_options=settings)
    assert machine.used == {1} and machine.runs == 1


def run_python(program):
    """In a new process, since the tests switch ONNX Runtime's log off."""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result


@pytest.mark.skipif(
    devices.CUDA_PROVIDER not in ort.get_available_providers(), reason="needs onnxruntime-gpu"
)
@pytest.mark.parametrize("index", [0, 99])
def test_only_the_warning_about_plugins_is_left_out(index):
    """It comes before the provider loads, so no GPU is needed to see it."""
    unused = onnx.load_from_string(MODEL)
    unused.graph.initializer.append(onnx.numpy_helper.from_array(np.ones(1), "unused_weight"))
    printed = run_python(f"""
import contextlib, os, onnxruntime as ort
from onnx_ops.runtime import cuda_provider
os.environ["ORT_CUDA_UNAVAILABLE"] = "1"
with contextlib.suppress(RuntimeError):
    model = {unused.SerializeToString()!r}
    cuda_provider.open_session(model, ort.SessionOptions(), {{"device_id": "{index}"}})
os.write(2, b"afterwards")
""").stderr
    assert "plugin EP" not in printed
    assert "unused_weight" in printed and printed.endswith("afterwards")


@pytest.mark.gpu
@pytest.mark.parametrize("first", ["", "import torch"], ids=["alone", "after torch"])
def test_a_clean_run_prints_nothing(first):
    result = run_python(f"""
{first}
import numpy, onnx_ops
for device in (None, "cuda", "cuda:0"):
    session = onnx_ops.session({MODEL!r}, device=device)
    assert session.get_providers()[0] == "CUDAExecutionProvider"
    settings = session.get_provider_options()["CUDAExecutionProvider"]
    assert settings["device_id"] == settings["use_tf32"] == "0"
    assert session.run(None, {{"x": numpy.float32([-1, 2])}})[0].tolist() == [1, 2]
""")
    assert (result.stdout, result.stderr) == ("", "")


@pytest.mark.gpu
def test_generating_prints_no_warning(exported):
    arguments = ["generate", str(exported), "--prompt", "a", "--max-new-tokens", "4", "--json"]
    result = run_python(
        f"from onnx_ops.cli.program import main; raise SystemExit(main({arguments}))"
    )
    assert devices.CUDA_PROVIDER in result.stdout
    assert "onnxruntime" not in result.stderr and "warning" not in result.stderr.lower()


def test_copies_select_their_gpu_first(monkeypatch):
    """In a new thread they would otherwise run on GPU 0."""
    done = []
    monkeypatch.setattr(cuda_driver, "select", done.append)
    value = types.SimpleNamespace(update_inplace=done.append, numpy=lambda: done.append("read"))
    workspace = Workspace(devices.Device("cuda", 1))
    workspace.write(value, "written")
    workspace.read(value)
    assert done == [1, "written", 1, "read"]
