"""ONNX Runtime's CUDA provider: loading it, trying it on a GPU, and opening sessions on it."""

import contextlib
import functools
import io
import os
import re
import sys
import tempfile
import threading
from collections.abc import Iterator, Mapping

import numpy as np
import onnx.parser
import onnxruntime as ort

from onnx_ops.runtime import cuda_advice, cuda_driver

NAME = "CUDAExecutionProvider"

_PROBE = """<ir_version: 8, opset_import: ["" : 15]>
probe (float[1] x) => (float[1] y) { y = Neg(x) }"""
_NEEDLESS_WARNING = b"No registered plugin EP device found for 'CUDAExecutionProvider'"
_STDERR_TURN = threading.Lock()


def problem(index: int) -> str | None:
    """Why the provider cannot run on this GPU, and what to do. No other GPU is touched."""
    if NAME not in ort.get_available_providers():
        return (
            f"this onnxruntime {ort.__version__} has no CUDA provider; run `pip uninstall -y "
            "onnxruntime onnxruntime-gpu && pip install onnxruntime-gpu`"
        )
    if index >= (
        count := cuda_driver.gpu_count()
    ):  # with none, loading the provider of 1.22 crashes
        return f"the NVIDIA driver shows {count} GPUs; check nvidia-smi and CUDA_VISIBLE_DEVICES"
    missing = _load_libraries()
    try:
        _probe(index)
    except Exception as error:  # ONNX Runtime's exceptions share no base class
        return cuda_advice.explain(str(error), index, missing)
    return None


def open_session(
    model: str | bytes, options: ort.SessionOptions, settings: Mapping[str, str]
) -> ort.InferenceSession:
    """`settings` are the provider's options.

    From 1.26 on, ONNX Runtime takes a `device_id` among them as a request for a plugin, and warns
    that there is none before it uses its own provider. GPU 0 is the default, and needs no id.
    """
    settings = {key: value for key, value in settings.items() if (key, value) != ("device_id", "0")}
    providers = [(NAME, settings), "CPUExecutionProvider"]
    with _without_needless_warning() if "device_id" in settings else contextlib.nullcontext():
        opened = ort.InferenceSession(model, options, providers=providers, enable_fallback=0)
    opened.disable_fallback()
    if opened.get_providers()[0] != NAME:
        raise RuntimeError("ONNX Runtime could not start its CUDA provider; its log above says why")
    return opened


@contextlib.contextmanager
def _without_needless_warning() -> Iterator[None]:
    """Holds back standard error, and then passes on all its other lines.

    Raising the log level would hide other warnings, and the user's level cannot be read back.
    """
    if sys.__stderr__ is None:  # the process started without one
        yield
        return
    with _STDERR_TURN, tempfile.TemporaryFile() as held, open(os.dup(2), "wb") as stderr:
        os.dup2(held.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(stderr.fileno(), 2)
            held.seek(0)
            stderr.writelines(line for line in held if _NEEDLESS_WARNING not in line)


@functools.cache
def _load_libraries() -> list[str]:
    """Loads the CUDA libraries that pip installed, and returns the names of those that failed.

    An imported torch is no substitute: it may be built for another CUDA, or for none.
    """
    with contextlib.redirect_stdout(io.StringIO()) as complaints:
        ort.preload_dlls()
    return re.findall(r"^Failed to load (lib[\w.]+):", complaints.getvalue(), re.MULTILINE)


@functools.cache
def _probe(index: int) -> None:
    """Runs an operator: a wheel with no code for a GPU can still allocate and load a model there.

    Only a success is remembered.
    """
    # This raises the cause where a session would only log it, and fall back to the CPU.
    ort.OrtValue.ortvalue_from_shape_and_type([1], np.float32, "cuda", index)
    options = ort.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    model = onnx.parser.parse_model(_PROBE).SerializeToString()
    session = open_session(model, options, {"device_id": str(index)})
    (result,) = session.run(None, {"x": np.array([3], np.float32)})
    if result.tolist() != [-3]:
        raise RuntimeError(f"it gives {result[0]} as the negative of 3")
