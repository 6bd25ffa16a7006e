"""Torch tensors as ONNX Runtime's inputs and outputs, by address, which bfloat16 needs."""

from collections.abc import Mapping

import onnxruntime as ort
import torch
from torch import Tensor

from te_softmax._runtime.abi import ONNX_TYPES


def bind(
    session: ort.InferenceSession, inputs: Mapping[str, Tensor], outputs: Mapping[str, Tensor]
) -> ort.IOBinding:
    """The tensors must be contiguous. They live as long as the binding, and are ready on return."""
    binding, held = session.io_binding(), []
    for attach, tensors in ((binding.bind_input, inputs), (binding.bind_output, outputs)):
        for name, t in tensors.items():
            assert t.is_contiguous()
            held.append(t if t.numel() else t.new_empty(1))  # an empty tensor has no address
            place = t.device.type, t.device.index or 0
            attach(name, *place, ONNX_TYPES[t.dtype], list(t.shape), held[-1].data_ptr())
    for device in {t.device for t in held if t.is_cuda}:
        torch.cuda.current_stream(device).synchronize()
    binding.held = held
    return binding
