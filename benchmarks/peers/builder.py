"""Writes a peer's graph by hand, with no shape arithmetic."""

from collections.abc import Mapping
from typing import Any

import onnx
import torch
from onnx import helper
from torch import Tensor

import onnx_ops
from harness.sessions import bound_run
from harness.timing import Call
from peers.ort_nodes import OPSETS, declared
from te_softmax._runtime.abi import ONNX_TYPES


class Builder:
    def __init__(self) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.weights: list[onnx.TensorProto] = []

    def weight(self, t: Tensor) -> str:
        name, raw = f"w{len(self.weights)}", t.detach().contiguous().view(torch.uint8).cpu().numpy()
        self.weights.append(
            helper.make_tensor(name, ONNX_TYPES[t.dtype], t.shape, raw.tobytes(), raw=True)
        )
        return name

    def add(self, op_type: str, inputs: list[str], outputs: list[str], **attributes: Any) -> str:
        self.nodes.append(helper.make_node(op_type, inputs, outputs, **attributes))
        return outputs[0]

    def op(self, op_type: str, *inputs: str, **attributes: Any) -> str:
        return self.add(op_type, list(inputs), [f"t{len(self.nodes)}"], **attributes)

    def product(self, x: str, layer: Any) -> str:
        is_transposed = isinstance(layer, torch.nn.Linear)
        return self.op("MatMul", x, self.weight(layer.weight.T if is_transposed else layer.weight))

    def linear(self, x: str, layer: Any) -> str:
        return self.op("Add", self.product(x, layer), self.weight(layer.bias))

    def norm(self, x: str, layer: Any) -> str:
        weights = self.weight(layer.weight), self.weight(layer.bias)
        return self.op("LayerNormalization", x, *weights, epsilon=layer.eps)

    def thirds(self, x: str) -> list[str]:
        parts = [f"{x}.{name}" for name in "qkv"]
        self.add("Split", [x], parts, axis=-1, num_outputs=3)
        return parts

    def bound(
        self, inputs: Mapping[str, Tensor], outputs: Mapping[str, Tensor], **provider_options: str
    ) -> Call:
        graph = helper.make_graph(
            self.nodes, "peer", declared(inputs), declared(outputs), self.weights
        )
        session = onnx_ops.session(
            helper.make_model(graph, ir_version=10, opset_imports=OPSETS).SerializeToString(),
            device="cuda",
            fused=False,
            provider_options=provider_options,
        )
        return bound_run(session, inputs, outputs)
