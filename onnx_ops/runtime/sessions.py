"""Opens ONNX Runtime sessions, with our library or without."""

import ctypes
import os
import warnings
import weakref
from pathlib import Path

import onnx_ir as ir
import onnxruntime as ort
from onnxruntime.capi.onnxruntime_pybind11_state import (
    EPFail,
    Fail,
    InvalidArgument,
    RuntimeException,
)

from onnx_ops.graph import files
from onnx_ops.ops.table import TUNED_ONLY
from onnx_ops.runtime import cuda_provider, native
from onnx_ops.runtime.devices import CPU_PROVIDER, Device, choose_device

# What a run or the driver fails with. ONNX Runtime's exceptions share no base class.
RUN_ERRORS = (MemoryError, RuntimeError, EPFail, Fail, InvalidArgument, RuntimeException)
_QUANTISED_KERNELS_SINCE = (1, 25)
_OPEN: "weakref.WeakSet[ort.InferenceSession]" = weakref.WeakSet()


def _keep_inherited() -> None:
    """Freeing a session in a forked child would wait for threads that only the parent has."""
    for opened in _OPEN:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(opened))


os.register_at_fork(after_in_child=_keep_inherited)


def open_session(
    model: str | os.PathLike[str] | bytes,
    device: Device,
    *,
    fused: bool,
    options: ort.SessionOptions | None = None,
    provider_options: dict[str, str] | None = None,
    weights_folder: Path | None = None,
) -> ort.InferenceSession:
    if not isinstance(model, bytes):
        model = os.fspath(model)
        files.require_model(model)
    options = options or ort.SessionOptions()
    _register(options, fused)
    _look_for_weights(options, weights_folder)
    try:
        if device.kind == "cuda":
            settings = {"use_tf32": "0", **(provider_options or {}), "device_id": str(device.index)}
            opened = cuda_provider.open_session(model, options, settings)
        else:
            opened = ort.InferenceSession(
                model, options, providers=[CPU_PROVIDER], enable_fallback=0
            )
            opened.disable_fallback()
    except Exception:
        if not isinstance(model, bytes) and not model.endswith(".ort"):
            types = {node.op_type for node in files.load(Path(model)).graph}  # or it is damaged
            if fused and device.kind == "cpu" and types & TUNED_ONLY:
                raise ValueError(
                    f"{model} was tuned for CUDA, and our library has no CPU kernel for its "
                    "layers; open the export's own model.onnx, or pass fused=False"
                ) from None
        raise
    _OPEN.add(opened)
    return opened


def open_model(
    model: ir.Model,
    path: Path,
    device: Device,
    *,
    fused: bool,
    options: ort.SessionOptions,
    provider_options: dict[str, str] | None = None,
) -> ort.InferenceSession:
    """Opens what was loaded from `path` and then changed. Its weights stay in their files."""
    data = ir.to_proto(model).SerializeToString()
    return open_session(
        data,
        device,
        fused=fused,
        options=options,
        provider_options=provider_options,
        weights_folder=files.weights_folder(path),
    )


def _look_for_weights(options: ort.SessionOptions, folder: Path | None) -> None:
    """Options that are used again must not point at the last model's weights."""
    key, mark = "session.model_external_initializers_file_folder_path", "te_softmax.sets_folder"
    if folder is not None and not _entry(options, mark):
        options.add_session_config_entry(mark, "1")
    wanted = str(folder or "")
    if _entry(options, mark) and _entry(options, key) != wanted:  # setting it twice logs a warning
        options.add_session_config_entry(key, wanted)


def usual_options() -> ort.SessionOptions:
    """For a session of our own, which runs inputs of many shapes."""
    options = ort.SessionOptions()
    options.log_severity_level = 3  # it warns about shape arithmetic staying on the CPU
    options.enable_mem_pattern = False  # it would keep one for each shape
    return options


def open_small_model(model: ir.Model) -> ort.InferenceSession:
    """On one CPU thread, with standard operators only."""
    options = usual_options()
    options.intra_op_num_threads = 1
    data = ir.to_proto(model).SerializeToString()
    return open_session(data, Device("cpu"), fused=False, options=options)


def warn_if_quantised_runs_slowly(weights: str | None) -> None:
    if weights and runtime_version() < _QUANTISED_KERNELS_SINCE:
        warnings.warn(
            f"ONNX Runtime {ort.__version__} widens 8-bit weights anew at every run, which is "
            "slower than not quantising; upgrade it to 1.25 or later",
            stacklevel=3,
        )


def runtime_version() -> tuple[int, ...]:
    return tuple(map(int, ort.__version__.split(".")[:2]))


def _entry(options: ort.SessionOptions, key: str) -> str | None:
    try:
        return options.get_session_config_entry(key)
    except RuntimeError:
        return None


def _register(options: ort.SessionOptions, fused: bool) -> None:
    """Options cannot register a library twice or forget it, so they are marked."""
    mark = "te_softmax.registered"
    registered = bool(_entry(options, mark))
    if registered and not fused:
        raise ValueError("these options already hold the library; pass new ones with fused=False")
    if fused and not registered:
        options.register_custom_ops_library(native.library_path())
        options.add_session_config_entry(mark, "1")


def session(
    path: str | os.PathLike[str] | bytes,
    *,
    device: object = None,
    fused: bool = True,
    options: ort.SessionOptions | None = None,
    provider_options: dict[str, str] | None = None,
) -> ort.InferenceSession:
    """Opens a model, given as a path or as bytes, in ONNX Runtime.

    Args:
        device: "cpu", "cuda" or "cuda:N"; an error if that cannot run. None takes the GPU if
            there is a usable one.
        fused: False leaves our library out, so fused nodes run as their standard operators.
        options: ONNX Runtime's session options. The library is registered on them.
        provider_options: for the CUDA provider. TF32 is off unless set here.
    """
    gpu = (provider_options or {}).get("device_id")
    if gpu is not None and str(device).startswith("cuda:"):
        device = f"cuda:{gpu}"  # the provider's own option wins
    chosen = choose_device(device, fused=fused, gpu=int(gpu or 0))
    return open_session(
        path, chosen, fused=fused, options=options, provider_options=provider_options
    )
