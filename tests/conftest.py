import functools
import gc
import os
import zlib

import onnxruntime
import pytest
import torch
from torch.onnx._internal._lazy_import import onnxscript_apis

import te_softmax
from onnx_ops.cli.program import main
from onnx_ops.runtime import devices
from support.models import byte_tokenizer, tiny_gpt2
from support.paths import DEVICES, PATHS

onnxruntime.set_default_logger_severity(4)
# Workers inherit this. They share the cores, so a thread that spins while it waits slows them all.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"  # transformers may import it too
# torch would parse the source of this constant list for every export, which is half of a small one.
onnxscript_apis.get_torchlib_ops = functools.cache(onnxscript_apis.get_torchlib_ops)
THREADED = ("ops", "pytorch", "generation")  # the folders whose tests depend on threads


def pytest_addoption(parser):
    parser.addoption(
        "--require-gpu", action="store_true", help="fail the GPU tests that would skip"
    )
    parser.addoption("--extended", action="store_true", help="also run the tests so marked")
    parser.addoption("--seeds", type=int, default=40, help="random problems per property test")
    parser.addoption("--part", metavar="K/N", help="run the Kth of N like parts of the selection")


@pytest.hookimpl(trylast=True)  # after -k and -m
def pytest_collection_modifyitems(config, items):
    if part := config.getoption("--part"):
        items[:] = part_of(items, part)
    items[:] = with_long_tests_apart(items)


def pytest_collection_finish():
    gc.collect()
    gc.freeze()  # or every later collection would walk the libraries and ten thousand tests


def part_of(items, part):
    """Tests are dealt in a fixed, mixed order, so that no part gets all of a slow type or size."""
    number, _, count = part.partition("/")
    if not (number.isdecimal() and count.isdecimal() and 1 <= int(number) <= int(count)):
        raise pytest.UsageError(f"--part is {part!r}; expected K/N, with K from 1 to N")
    mixed = sorted(items, key=lambda item: zlib.crc32(item.nodeid.encode()))
    chosen = set(mixed[int(number) - 1 :: int(count)])
    return [item for item in items if item in chosen]


def with_long_tests_apart(items):
    """xdist gives neighbours to one worker, so the long tests are spread over the first half."""
    long = [item for item in items if item.get_closest_marker("long")]
    ordered = [item for item in items if not item.get_closest_marker("long")]
    for index, item in enumerate(long):
        ordered.insert(index * len(items) // (2 * len(long)), item)
    return ordered


def pytest_generate_tests(metafunc):
    if "seed" in metafunc.fixturenames:
        metafunc.parametrize("seed", range(metafunc.config.getoption("--seeds")))


@functools.cache
def gpu_problem():
    return devices.cuda_problem() or (None if torch.cuda.is_available() else "torch has no CUDA")


def share_the_cores(item):
    """Beside other workers, a tiny model spends more on waking a second thread than it gains."""
    threads = 2 if item.path.parent.name in THREADED else 1
    torch.set_num_threads(threads)
    os.environ["OMP_NUM_THREADS"] = os.environ["ORT_INTRA_OP_NUM_THREADS"] = str(threads)


def pytest_runtest_setup(item):
    if "PYTEST_XDIST_WORKER" in os.environ:
        share_the_cores(item)
    if item.get_closest_marker("extended") and not item.config.getoption("--extended"):
        pytest.skip("it takes long; pass --extended")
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
        assert main([str(argument) for argument in arguments]) == status
        return capsys.readouterr()

    return run


@pytest.fixture(scope="session")
def exported(tmp_path_factory):
    """A tiny GPT-2's folder, which tests must not change."""
    folder = tmp_path_factory.mktemp("exported")
    return te_softmax.export_pretrained(tiny_gpt2(), folder, tokenizer=byte_tokenizer())
