"""Every way to run a function of tensors that uses our operators."""

import io
import os
from dataclasses import dataclass
from unittest import mock

import onnxruntime as ort
import pytest
import torch

import onnx_ops
import te_softmax
from te_softmax._runtime import binding as _binding


def runs_hopper_kernels():
    built = "sm_90a" in onnx_ops.runtime.native.cuda_architectures()
    wanted = not os.environ.get("TE_SOFTMAX_CUDA_ISA")
    return built and wanted and torch.cuda.get_device_capability() == (9, 0)


class Wrapped(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


def as_tuple(value):
    return value if isinstance(value, tuple) else (value,)


_EXPORTS = {}


def export(function, inputs, *, fused, dynamo=False, key=None, **keywords):
    """The model's bytes. The keyword `dynamic` gives a {axis: name} for each input.

    Several paths run the same file, and dynamo takes seconds to write it. So calls with the same
    `key`, form and exporter share one export. The key must stand for all the other arguments.
    """
    if key is None:
        return _export(function, inputs, fused, dynamo, **keywords)
    if (key, fused, dynamo) not in _EXPORTS:
        _EXPORTS[key, fused, dynamo] = _export(function, inputs, fused, dynamo, **keywords)
    return _EXPORTS[key, fused, dynamo]


def _export(function, inputs, fused, dynamo, dynamic=None, **keywords):
    names = [f"x{i}" for i in range(len(inputs))]
    if dynamic and dynamo:
        keywords["dynamic_shapes"] = (tuple(dynamic),)
    elif dynamic:
        keywords["dynamic_axes"] = dict(zip(names, dynamic, strict=True))
    exporter = te_softmax.export if fused else torch.onnx.export
    model, inputs = Wrapped(function).eval(), tuple(t.clone() for t in inputs)
    if dynamo:
        program = exporter(model, inputs, dynamo=True, verbose=False, input_names=names, **keywords)
        return program.model_proto.SerializeToString()
    file = io.BytesIO()
    exporter(model, inputs, file, dynamo=False, input_names=names, **keywords)
    return file.getvalue()


def open_session(model, device, *, library, optimise=True, **provider_options):
    options = ort.SessionOptions()
    options.intra_op_num_threads = 2
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    if not optimise:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnx_ops.session(
        model, device=device, fused=library, options=options, provider_options=provider_options
    )
    assert session.get_providers()[0] == f"{device.upper()}ExecutionProvider"
    return session


def bind(session, inputs, outputs):
    """Inputs are named x0, x1, ..., and the exporter drops those that it does not need."""
    return _binding.bind(
        session,
        {arg.name: inputs[int(arg.name[1:])] for arg in session.get_inputs()},
        {arg.name: t for arg, t in zip(session.get_outputs(), outputs, strict=True)},
    )


def run_bound(session, inputs, outputs):
    binding = bind(session, inputs, outputs)
    session.run_with_iobinding(binding)
    binding.synchronize_outputs()


def moved(tensor, device):
    """A copy with the same strides and offset."""
    whole = torch.empty(0, dtype=tensor.dtype).set_(tensor.untyped_storage())
    return whole.to(device, copy=True).as_strided(
        tensor.shape, tensor.stride(), tensor.storage_offset()
    )


@dataclass(frozen=True)
class Path:
    """
    torch: our kernel in PyTorch. plain: what other devices run. kernel: our kernel in ONNX Runtime.
    standard: plain `torch.onnx.export`. fallback: a fused file without the library.
    """

    kind: str
    device: str
    optimise: bool = True

    @property
    def is_cpu_kernel(self):
        return self.device == "cpu" and self.kind in ("torch", "kernel")

    def prepare(self, function, example, **keywords):
        """A function from CPU tensors to CPU tensors, which leaves its arguments alone."""
        if self.kind in ("torch", "plain"):
            return lambda *inputs: self._in_torch(function, inputs)
        model = export(function, example, fused=self.kind != "standard", **keywords)
        session = open_session(
            model, self.device, library=self.kind == "kernel", optimise=self.optimise
        )
        return lambda *inputs: self._in_ort(session, function, inputs)

    def __call__(self, function, *inputs):
        return self.prepare(function, inputs)(*inputs)

    def _in_torch(self, function, inputs):
        inputs = [moved(t, self.device) for t in inputs]
        with mock.patch("te_softmax.functional.has_kernels", lambda _: self.kind == "torch"):
            return self._to_cpu(as_tuple(function(*inputs)))

    def _in_ort(self, session, function, inputs):
        shapes = as_tuple(function(*(t.to("meta") for t in inputs)))
        outputs = [torch.full(t.shape, 77, dtype=t.dtype, device=self.device) for t in shapes]
        before = sum(onnx_ops.kernel_launches().values())
        run_bound(session, [t.to(self.device, copy=True).contiguous() for t in inputs], outputs)
        launched = sum(onnx_ops.kernel_launches().values()) > before
        assert launched == (self.kind == "kernel" and outputs[0].numel() > 0)
        return self._to_cpu(outputs)

    @staticmethod
    def _to_cpu(outputs):
        outputs = tuple(t.cpu() for t in outputs)
        return outputs[0] if len(outputs) == 1 else outputs


def _param(path):
    name = f"{path.kind}-{path.device}" + ("" if path.optimise else "-unoptimised")
    return pytest.param(path, id=name, marks=[pytest.mark.gpu] if path.device == "cuda" else [])


DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
ORT_PATHS = [
    _param(Path(kind, device, optimise))
    for device in ("cpu", "cuda")
    for kind in ("kernel", "standard", "fallback")
    for optimise in (True, False)
]
PATHS = [
    _param(Path("torch", "cpu")),
    _param(Path("torch", "cuda")),
    _param(Path("plain", "cpu")),
    *ORT_PATHS,
]
