"""Chooses the device that was asked for, or raises an error that says why it cannot run."""

import os
import re
import warnings
from dataclasses import dataclass

from onnx_ops.runtime import cuda_provider, native

CPU_PROVIDER, CUDA_PROVIDER = "CPUExecutionProvider", cuda_provider.NAME


@dataclass(frozen=True)
class Device:
    kind: str
    index: int = 0

    @property
    def provider(self) -> str:
        return CUDA_PROVIDER if self.kind == "cuda" else CPU_PROVIDER


def cuda_problem(index: int = 0, *, fused: bool = True) -> str | None:
    """Why a session cannot run on this GPU, and what to do. None if it can."""
    if fused or native.cuda_architectures():
        try:
            native.cuda_device(index)
        except RuntimeError as error:
            # Stock ONNX Runtime may run where our kernels cannot.
            if fused or cuda_provider.problem(index):
                return str(error)
    return cuda_provider.problem(index)


def choose_device(device: object = None, *, fused: bool = True, gpu: int = 0) -> Device:
    """Reads "cpu", "cuda" or "cuda:N". None means the GPU if it can be used, and else the CPU.

    `gpu` is the one meant by None and "cuda".
    """
    if device is None:
        if not os.path.exists("/dev/nvidiactl") and not os.path.exists("/dev/dxg"):
            return Device("cpu")
        problem = cuda_problem(gpu, fused=fused)
        if problem and os.environ.get("CUDA_VISIBLE_DEVICES") not in ("", "-1"):
            warnings.warn(f"running on the CPU, since CUDA cannot be used: {problem}", stacklevel=3)
        return Device("cpu") if problem else Device("cuda", gpu)
    if str(device) == "cpu":
        return Device("cpu")
    match = re.fullmatch(r"cuda(?::(\d{1,4}))?", str(device))
    if match is None:
        raise ValueError(f"device is {device!r}; expected 'cpu', 'cuda' or 'cuda:N'")
    index = int(match[1] or gpu)
    if problem := cuda_problem(index, fused=fused):
        raise RuntimeError(f"cannot run on {device}: {problem}")
    return Device("cuda", index)
