"""Show versions, the GPU, and what is missing."""

import argparse
import importlib.metadata
import platform

from onnx_ops import __version__
from onnx_ops.cli.common import Answer
from onnx_ops.runtime import native

_OPTIONAL = {
    "torch": "run the operators in PyTorch and to export",
    "onnxscript": "export",
    "transformers": "export pretrained models",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It takes none."""


def run(args: argparse.Namespace) -> Answer:
    if not args.json:
        print(report())
    return facts()


def _version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def _library() -> dict[str, str]:
    from onnx_ops.runtime.devices import cuda_problem

    try:
        facts = {"library": native.library_path(), "CPU kernels": native.cpu_instructions()}
    except OSError as error:
        return {"library": f"missing: {error}"}
    facts["CUDA code"] = " ".join(native.cuda_architectures()) or "none"
    try:
        facts["GPU"] = native.cuda_device()
    except RuntimeError as error:
        return facts | {"GPU": f"none usable: {error}", "default device": "cpu"}
    problem = cuda_problem()
    return facts | {"default device": f"cpu, since {problem}" if problem else "cuda"}


def facts() -> dict[str, str]:
    import onnxruntime as ort

    facts = {"te-softmax": __version__, "Python": platform.python_version()}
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
