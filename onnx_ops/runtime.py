"""ONNX Runtime sessions on the device that was asked for, or an error that says why not."""

import contextlib
import functools
import io
import os
import re
import sys
import warnings
from dataclasses import dataclass
from pathlib import Path

import onnxruntime as ort

from onnx_ops import files, native

CPU_PROVIDER, CUDA_PROVIDER = "CPUExecutionProvider", "CUDAExecutionProvider"


@dataclass(frozen=True)
class Device:
    kind: str
    index: int = 0

    @property
    def provider(self) -> str:
        return CUDA_PROVIDER if self.kind == "cuda" else CPU_PROVIDER


@functools.cache
def _load_cuda_libraries() -> str:
    """Loads the CUDA libraries that pip installed, which importing torch would otherwise do."""
    complaints = io.StringIO()
    if sys.modules.get("torch") is None:
        with contextlib.redirect_stdout(complaints):
            ort.preload_dlls()
    return complaints.getvalue().strip()


def _provider_problem(index: int) -> str | None:
    if CUDA_PROVIDER not in ort.get_available_providers():
        return (
            f"this onnxruntime {ort.__version__} has no CUDA provider; run `pip uninstall -y "
            "onnxruntime onnxruntime-gpu && pip install onnxruntime-gpu`"
        )
    complaints = _load_cuda_libraries()
    try:
        ort.OrtValue.ortvalue_from_shape_and_type([1], 1, "cuda", index)
    except Exception as error:  # ONNX Runtime's exceptions share no base class
        return (
            f"ONNX Runtime's CUDA provider does not start ({complaints or error}); install its "
            "libraries with `pip install 'onnxruntime-gpu[cuda,cudnn]'`"
        )
    return None


def cuda_problem(index: int = 0, *, fused: bool = True) -> str | None:
    """Why a session cannot run on this GPU, and what to do. None if it can."""
    if fused or native.cuda_architectures():
        try:
            native.cuda_device(index)
        except RuntimeError as error:
            # Stock ONNX Runtime may run where our kernels cannot.
            if fused or _provider_problem(index):
                return str(error)
    return _provider_problem(index)


def choose_device(device: object = None, *, fused: bool = True) -> Device:
    """Reads "cpu", "cuda" or "cuda:N". None means the GPU if it can be used, and else the CPU."""
    if device is None:
        if not os.path.exists("/dev/nvidiactl") and not os.path.exists("/dev/dxg"):
            return Device("cpu")
        problem = cuda_problem(fused=fused)
        if problem and os.environ.get("CUDA_VISIBLE_DEVICES") not in ("", "-1"):
            warnings.warn(f"running on the CPU, since CUDA cannot be used: {problem}", stacklevel=3)
        return Device("cpu" if problem else "cuda")
    if str(device) == "cpu":
        return Device("cpu")
    match = re.fullmatch(r"cuda(?::(\d{1,4}))?", str(device))
    if match is None:
        raise ValueError(f"device is {device!r}; expected 'cpu', 'cuda' or 'cuda:N'")
    index = int(match[1] or 0)
    if problem := cuda_problem(index, fused=fused):
        raise RuntimeError(f"cannot run on {device}: {problem}")
    return Device("cuda", index)


def open_session(
    model: str | os.PathLike[str] | bytes,
    device: Device,
    *,
    fused: bool,
    options: ort.SessionOptions | None = None,
    provider_options: dict[str, str] | None = None,
) -> ort.InferenceSession:
    if not isinstance(model, bytes):
        model = os.fspath(model)
        files.require_model(model)
    options = options or ort.SessionOptions()
    _register(options, fused)
    providers: list[str | tuple[str, dict[str, str]]] = [CPU_PROVIDER]
    if device.kind == "cuda":
        settings = {"device_id": str(device.index), "use_tf32": "0", **(provider_options or {})}
        providers.insert(0, (CUDA_PROVIDER, settings))
    try:
        opened = ort.InferenceSession(model, options, providers=providers, enable_fallback=0)
    except Exception:
        if not isinstance(model, bytes) and not model.endswith(".ort"):
            files.load(Path(model))  # which has the plainer words for a damaged file
        raise
    opened.disable_fallback()
    if opened.get_providers()[0] != device.provider:
        raise RuntimeError(
            "ONNX Runtime could not load its CUDA provider; its log above names the missing "
            "library. Try `pip install 'onnxruntime-gpu[cuda,cudnn]'`"
        )
    return opened


def _register(options: ort.SessionOptions, fused: bool) -> None:
    """Options cannot register a library twice or forget it, so they are marked."""
    mark = "te_softmax.registered"
    try:
        registered = bool(options.get_session_config_entry(mark))
    except RuntimeError:
        registered = False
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
    chosen = choose_device(device, fused=fused)
    return open_session(
        path, chosen, fused=fused, options=options, provider_options=provider_options
    )
