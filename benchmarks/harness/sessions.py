"""ONNX Runtime sessions that can be timed fairly."""

from collections.abc import Mapping

import onnxruntime as ort
import torch

from harness.timing import Call
from te_softmax._runtime.binding import bind


def cpu_options() -> ort.SessionOptions:
    """Sessions take turns, and an idle one's threads must not spin against the others'."""
    options = ort.SessionOptions()
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return options


def bound_run(
    session: ort.InferenceSession,
    inputs: Mapping[str, torch.Tensor],
    outputs: Mapping[str, torch.Tensor],
) -> Call:
    """Runs a CUDA session on tensors that stay on the GPU."""
    assert session.get_providers()[0] == "CUDAExecutionProvider"
    binding = bind(session, inputs, outputs)
    return lambda: session.run_with_iobinding(binding)
