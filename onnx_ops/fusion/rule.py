"""What the rules share: how one replaces a node or refuses to, and our node's conditions."""

import abc
from collections.abc import Sequence
from typing import Any

import onnx_ir as ir

from onnx_ops.graph.builder import FLOAT_TYPES, Graph, IrGraph, Value
from onnx_ops.passes.shapes import Shapes, Size

_LARGEST_HEAD = 512


class Refusal(Exception):
    """Why a node stays as it is."""


def require(condition: object, reason: str) -> None:
    if not condition:
        raise Refusal(reason)


class RewriterGraph(IrGraph):
    """Builds a rule's replacement, knowing more types and sizes than the file declares."""

    def __init__(self, nodes: list[ir.Node], opset: int, shapes: Shapes) -> None:
        super().__init__(nodes, opset)
        self._shapes = shapes

    def dtype(self, value: Value) -> int | None:
        return self._shapes.dtype(value)

    def size(self, value: Value, axis: int) -> int | None:
        size = (self._shapes.of(value) or [None] * 4)[axis]
        return size if isinstance(size, int) else None


class Rule(abc.ABC):
    """`plan` raises a Refusal or returns what `build` needs. `root` is the node to replace."""

    def __init__(self, shapes: Shapes, opset: int) -> None:
        self.shapes, self.opset = shapes, opset

    @abc.abstractmethod
    def subject(self, root: ir.Node) -> ir.Node | None:
        """The node to report on, if `root` is a candidate at all."""

    @abc.abstractmethod
    def plan(self, root: ir.Node) -> Any: ...

    @abc.abstractmethod
    def build(self, g: Graph, plan: Any) -> Sequence[Value]: ...

    def apply(self, root: ir.Node) -> None:
        """The nodes that it replaces stay in the graph, unused."""
        assert root.graph is not None
        nodes: list[ir.Node] = []
        results = self.build(RewriterGraph(nodes, self.opset, self.shapes), self.plan(root))
        for new, old in zip(results, root.outputs, strict=True):
            self.shapes.inherit(new, old)
        for node in nodes:
            node.metadata_props.update(root.metadata_props)
        ir.convenience.replace_nodes_and_values(root.graph, root, [], nodes, root.outputs, results)

    def require_supported(
        self, values: Sequence[ir.Value | None], head_sizes: Sequence[Size]
    ) -> None:
        types = {self.shapes.dtype(value) for value in values}
        require(None not in types, "the types of q, k and v are not known")
        require(len(types) == 1, "q, k and v differ in type")
        (dtype,) = types
        require(dtype in FLOAT_TYPES, f"its type is {dtype}, not float32, float16 or bfloat16")
        require(
            not any(isinstance(size, int) and size > _LARGEST_HEAD for size in head_sizes),
            f"its head size is over {_LARGEST_HEAD}",
        )
