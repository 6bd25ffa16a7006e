"""What the host is, and the memory that it has in use."""

import os
from pathlib import Path

from onnx_ops.runtime import native


def host_megabytes(field: str = "VmRSS") -> float:
    """This process's resident memory, or with "VmHWM" the most that it has been."""
    return int(Path("/proc/self/status").read_text().split(f"{field}:")[1].split()[0]) * 1024e-6


def cpu_name() -> str:
    return f"{os.cpu_count()} CPU threads, {native.cpu_instructions()}"
