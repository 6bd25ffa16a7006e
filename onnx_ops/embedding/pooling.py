"""The graph from each token's state to one vector for each text, in standard operators."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from onnx_ops.graph.builder import IrGraph, Value

STATES, WEIGHTS, VECTORS = "last_hidden_state", "pooling_mask", "vectors"
MODES = ("cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken")
# torch's name of an activation, and ONNX's
ACTIVATIONS = {
    "Identity": "Identity",
    "Tanh": "Tanh",
    "ReLU": "Relu",
    "GELU": "Gelu",
    "Sigmoid": "Sigmoid",
}
_OPSET, _IR_VERSION = 20, 10


class Pooling:
    """Its methods add sentence-transformers' modules of those names, in turn.

    The mask is 1 at the tokens that count, which follow each other, and 0 elsewhere.
    """

    def __init__(self, modes: Sequence[str]) -> None:
        self._nodes: list[ir.Node] = []
        self._g = IrGraph(self._nodes, _OPSET)
        self._states = ir.val(STATES, ir.DataType.FLOAT, ["batch", "tokens", None])
        self._mask = ir.val(WEIGHTS, ir.DataType.FLOAT, ["batch", "tokens"])
        first, *others = map(self._pooled, modes)
        self._vectors = self._g.op("Concat", first, *others, axis=1) if others else first

    def _pooled(self, mode: str) -> Value:
        g, mask = self._g, self._mask
        axis, axes = g.constant(1), g.constant([1])
        if mode == "max":
            counts = g.op("Greater", g.unsqueeze(mask, 2), g.real(0.0))
            states = g.op("Where", counts, self._states, g.real(-np.inf))
            return g.op("ReduceMax", states, axes, keepdims=0)
        if mode in ("cls", "lasttoken"):
            others = g.op("CumSum", mask, axis, exclusive=1, reverse=int(mode == "lasttoken"))
            mask = g.op("Where", g.op("Less", others, g.real(0.5)), mask, g.real(0.0))
        elif mode == "weightedmean":
            ones = g.op("Max", mask, g.real(1.0))
            mask = g.op("Mul", mask, g.op("CumSum", ones, axis))
        total = g.op("Max", g.op("ReduceSum", mask, axes), g.real(1e-9))
        if mode == "mean_sqrt_len_tokens":
            total = g.op("Sqrt", total)
        shares = g.unsqueeze(g.op("Div", mask, total), 1)
        return g.squeeze(g.op("MatMul", shares, self._states), 1)

    def _weights(self, weights: Mapping[str, Any], layer: str) -> list[Value]:
        names = [name for name in (f"{layer}.weight", f"{layer}.bias") if name in weights]
        return [self._g.constant(weights[name], np.float32) for name in names]

    def dense(self, weights: Mapping[str, Any], activation: str, has_residual: bool) -> None:
        g, before = self._g, self._vectors
        product = g.op("Gemm", before, *self._weights(weights, "linear"), transB=1)
        self._vectors = g.op(ACTIVATIONS[activation], product)
        if has_residual:
            if projection := self._weights(weights, "residual"):
                before = g.op("Gemm", before, *projection, transB=1)
            self._vectors = g.op("Add", self._vectors, before)

    def layer_norm(self, weights: Mapping[str, Any]) -> None:
        scale_and_bias = self._weights(weights, "norm")
        self._vectors = self._g.op("LayerNormalization", self._vectors, *scale_and_bias)

    def normalize(self) -> None:
        g = self._g
        length = g.op("ReduceL2", self._vectors, g.constant([1]))
        self._vectors = g.op("Div", self._vectors, g.op("Max", length, g.real(1e-12)))

    def model(self) -> ir.Model:
        for number, node in enumerate(self._nodes):
            node.name = node.outputs[0].name = f"pooling.{number}"
        vectors = self._vectors
        vectors.name, vectors.dtype = VECTORS, ir.DataType.FLOAT
        vectors.shape = ir.Shape(["batch", "size"])
        inputs, opsets = [self._states, self._mask], {"": _OPSET}
        graph = ir.Graph(inputs, [vectors], nodes=self._nodes, opset_imports=opsets, name="pooling")
        return ir.Model(graph, ir_version=_IR_VERSION)


def append(model: ir.Model, pooling: ir.Model) -> None:
    """Leaves `model` with the vectors as its one output, so that only they leave the device."""
    graph, (states, mask), (vectors,) = model.graph, pooling.graph.inputs, pooling.graph.outputs
    nodes = list(pooling.graph)
    pooling.graph.inputs.clear()
    pooling.graph.outputs.clear()
    pooling.graph.remove(nodes)
    states.replace_all_uses_with(next(value for value in graph.outputs if value.name == STATES))
    graph.inputs.append(mask)
    graph.extend(nodes)
    graph.outputs.clear()
    graph.outputs.append(vectors)
    RemoveUnusedNodesPass()(model)
