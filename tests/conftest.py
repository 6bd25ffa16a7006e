import functools
import os

import onnxruntime
import pytest
import torch

import te_softmax.cli
from onnx_ops.runtime import sessions
from support.models import byte_tokenizer, tiny_gpt2
from support.paths import DEVICES, PATHS

onnxruntime.set_default_logger_severity(4)
# Workers inherit this. They share the cores, so a thread that spins while it waits slows them all.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")
os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"  # transformers may import it too
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(2)


def pytest_addoption(parser):
    parser.addoption(
        "--require-gpu", action="store_true", help="fail the GPU tests that would skip"
    )
    parser.addoption("--seeds", type=int, default=40, help="random problems per property test")


def pytest_generate_tests(metafunc):
    if "seed" in metafunc.fixturenames:
        metafunc.parametrize("seed", range(metafunc.config.getoption("--seeds")))


@functools.cache
def gpu_problem():
    return sessions.cuda_problem() or (None if torch.cuda.is_available() else "torch has no CUDA")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and (problem := gpu_problem()):
        (pytest.fail if item.config.getoption("--require-gpu") else pytest.skip)(
            f"no GPU: {problem}"
        )


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def shared_gpu():
    """Workers share one GPU, so none may sit on what a large test needed."""
    yield
    if torch.cuda.is_initialized() and torch.cuda.memory_reserved() > 2**29:
        torch.cuda.empty_cache()


@pytest.fixture(params=DEVICES)
def device(request):
    return request.param


@pytest.fixture(params=[torch.float32, torch.float16, torch.bfloat16], ids=["fp32", "fp16", "bf16"])
def dtype(request):
    return request.param


@pytest.fixture(params=PATHS)
def path(request):
    return request.param


@pytest.fixture(params=[False, True], ids=["torchscript", "dynamo"])
def dynamo(request):
    return request.param


@pytest.fixture
def checkpoint(tmp_path, monkeypatch):
    monkeypatch.setenv("TE_SOFTMAX_CACHE", str(tmp_path / "cache"))
    for part in (tiny_gpt2(), byte_tokenizer()):
        part.save_pretrained(tmp_path / "checkpoint")
    return tmp_path / "checkpoint"


@pytest.fixture
def run(capsys):
    """Runs the command line, and returns what it printed."""

    def run(*arguments, status=0):
        capsys.readouterr()
        assert te_softmax.cli.main([str(argument) for argument in arguments]) == status
        return capsys.readouterr()

    return run


@pytest.fixture(scope="session")
def exported(tmp_path_factory):
    """A tiny GPT-2's folder, which tests must not change."""
    folder = tmp_path_factory.mktemp("exported")
    return te_softmax.export_pretrained(tiny_gpt2(), folder, tokenizer=byte_tokenizer())
