"""Says why ONNX Runtime's CUDA provider failed, and what to install."""

import contextlib
import importlib.metadata
import re

import onnxruntime as ort

from onnx_ops.runtime import native


def explain(error: str, index: int, missing: list[str]) -> str:
    package = f"onnxruntime-gpu {ort.__version__}"
    if re.search("no kernel image|invalid device function", error):
        gpu = f"GPU {index}"
        with contextlib.suppress(RuntimeError):
            gpu = native.cuda_device(index)
        # 1.27 has code for sm_100. 1.26 is the last whose PTX serves every GPU from sm_90 on.
        wanted = (
            "onnxruntime-gpu==1.27.0"
            if gpu.endswith("(sm_100)")
            else f"onnxruntime-gpu==1.26.0 {_packages(12)}"
        )
        return f"{package} has no code for {gpu}; run `pip install {wanted}`, which has"
    if missing and "not available" in error:  # newer versions can do without some of them
        major = int(ort.cuda_version.split(".")[0])
        return (
            f"{package} is built for CUDA {major}, and cannot load {', '.join(missing)}; run "
            f"`pip install {_packages(major)}`"
        )
    return (
        f"the CUDA provider of {package} fails on GPU {index} ({' '.join(error.split())}); check "
        "the driver and the free memory with nvidia-smi"
    )


def _packages(major: int) -> str:
    """The provider's libraries for this major version of CUDA, as arguments of `pip install`.

    They install beside those of another CUDA, except for cuDNN, whose builds overwrite each other.
    So one that is there, such as torch's, stays. That rules out the wheel's own extras, in which
    cuBLAS comes only with cuDNN.
    """
    versions = {"cublas": major, "cuda-nvrtc": major, "cuda-runtime": major}
    versions |= {"cufft": major - 1, "curand": 10}
    packages = [
        f"nvidia-{name}-cu12" if major == 12 else f"nvidia-{name}~={version}.0"
        for name, version in versions.items()
    ]
    cudnns = (importlib.metadata.distributions(name=f"nvidia-cudnn-cu{n}") for n in (12, 13, major))
    if not any(any(found) for found in cudnns):
        packages.append(f"nvidia-cudnn-cu{major}~=9.0")
    return " ".join(packages)
