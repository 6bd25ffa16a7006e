"""What is installed, what can run, and what to do about anything missing."""

import importlib.metadata
import platform

import onnxruntime as ort

import onnx_ops
from onnx_ops.runtime import native, sessions

_OPTIONAL = {
    "torch": "run the operators in PyTorch and to export",
    "onnxscript": "export and to fuse",
    "transformers": "export pretrained models",
}


def _version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def _library() -> dict[str, str]:
    try:
        facts = {"library": native.library_path(), "CPU kernels": native.cpu_instructions()}
    except OSError as error:
        return {"library": f"missing: {error}"}
    facts["CUDA code"] = " ".join(native.cuda_architectures()) or "none"
    try:
        facts["GPU"] = native.cuda_device()
    except RuntimeError as error:
        return facts | {"GPU": f"none usable: {error}", "default device": "cpu"}
    problem = sessions.cuda_problem()
    return facts | {"default device": f"cpu, since {problem}" if problem else "cuda"}


def facts() -> dict[str, str]:
    facts = {"te-softmax": onnx_ops.__version__, "Python": platform.python_version()}
    for package, purpose in _OPTIONAL.items():
        facts[package] = _version(package) or f"missing: `pip install {package}` to {purpose}"
    facts["onnx"] = _version("onnx") or "unknown"
    facts["onnxruntime"] = ort.__version__
    if _version("onnxruntime") and _version("onnxruntime-gpu"):
        facts["onnxruntime"] += (
            " (onnxruntime and onnxruntime-gpu overwrite each other: uninstall both, then "
            "install onnxruntime-gpu)"
        )
    facts["providers"] = ", ".join(ort.get_available_providers())
    return facts | _library()


def report() -> str:
    return "\n".join(f"{name:<16}{fact}" for name, fact in facts().items())
