"""Writes a module as the graph of an exported folder."""

import contextlib
import io
import textwrap
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir
import torch
from onnx_ir.tensor_adapters import TorchTensor, from_torch_dtype
from torch import Tensor

from onnx_ops import passes
from onnx_ops.graph import files
from te_softmax._runtime import private
from te_softmax.exporting import export

_OPSET = 20  # the first with Gelu


class _MatricesAsInputs(torch.nn.Module):
    """The exporter copies a module's weights several times, and leaves its inputs alone."""

    def __init__(self, module: torch.nn.Module) -> None:
        super().__init__()
        self.module = module
        self.matrices = {name: w for name, w in module.named_parameters() if w.dim() == 2}

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        state, matrices = super().state_dict(*args, **kwargs), set(map(id, self.matrices.values()))
        for name in [name for name, tensor in state.items() if id(tensor) in matrices]:
            del state[name]
        return state

    def forward(self, *tensors: Tensor) -> Any:
        return self.module(*tensors[: len(tensors) - len(self.matrices)])


def _attach(graph: ir.Graph, matrices: dict[str, Any]) -> None:
    """Makes weights of those inputs. Each is read, and transposed, only as it is written."""
    for value in [value for value in graph.inputs if value.name in matrices]:
        graph.inputs.remove(value)
        weight = matrices[str(value.name)].detach()
        while value.uses() and all(node.op_type == "Transpose" for node in value.consumers()):
            weight, turned = weight.T, ir.val(value.name, value.dtype, weight.T.shape)
            for node in list(value.consumers()):
                node.outputs[0].replace_all_uses_with(turned)
                graph.remove(node, safe=True)
            value = turned
        value.const_value = TorchTensor(weight, value.name)
        graph.register_initializer(value)


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    with torch.no_grad(), warnings.catch_warnings(), private.without_exporter_log():
        warnings.simplefilter("ignore")
        yield


@dataclass
class Trace:
    module: torch.nn.Module  # whose `forward` takes the inputs as `*tensors`
    inputs: dict[str, Tensor]
    outputs: list[str]
    axes: dict[str, dict[int, str]]
    add_input_checks: Callable[[ir.Model], None] = lambda _: None

    def write(self, path: Path) -> None:
        model = None
        if private.HAS_TORCHSCRIPT_EXPORTER:  # which is some ten times as fast
            try:
                model = self._torchscript()
            except (RuntimeError, AssertionError, TypeError) as error:
                reason = textwrap.shorten(str(error), 200)
                warnings.warn(
                    f"trying torch's slower exporter, since the quicker fails: {reason}",
                    stacklevel=1,
                )
        model = self._dynamo() if model is None else model
        passes.tidy(model)
        passes.square_by_multiplying(model)
        self.add_input_checks(model)  # afterwards, since tidying takes the shapes on trust
        files.save(model, path)

    @_quietly()
    def _torchscript(self) -> ir.Model:
        module, written = _MatricesAsInputs(self.module).eval(), io.BytesIO()
        inputs = self.inputs | module.matrices
        export(
            module,
            tuple(inputs.values()),
            written,
            opset_version=_OPSET,
            input_names=list(inputs),
            output_names=self.outputs,
            dynamo=False,
            dynamic_axes=self.axes,
        )
        model = ir.from_proto(onnx.load_from_string(written.getvalue()))
        _attach(model.graph, module.matrices)
        self._restore_unused_inputs(model.graph)
        return model

    def _restore_unused_inputs(self, graph: ir.Graph) -> None:
        kept = {value.name for value in graph.inputs}
        for place, (name, example) in enumerate(self.inputs.items()):
            if name not in kept:
                shape = [self.axes[name].get(axis, n) for axis, n in enumerate(example.shape)]
                graph.inputs.insert(place, ir.val(name, from_torch_dtype(example.dtype), shape))

    @_quietly()
    def _dynamo(self) -> ir.Model:
        program = export(
            self.module.eval(),
            tuple(self.inputs.values()),
            opset_version=_OPSET,
            input_names=list(self.inputs),
            output_names=self.outputs,
            dynamo=True,
            dynamic_shapes=(tuple(self.axes[name] for name in self.inputs),),
            verbose=False,
        )
        assert program is not None
        return program.model
