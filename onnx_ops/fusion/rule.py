"""What the rules share: the conditions of our Attention node, and a record of each refusal."""

import abc
from collections.abc import Mapping, Sequence
from typing import Any

import onnx_ir as ir
from onnxscript import rewriter

from onnx_ops.graph.builder import Graph, Value, ir_attribute
from onnx_ops.ops.table import VERSION
from onnx_ops.passes.shapes import Shapes, Size

_TYPES = (ir.DataType.FLOAT, ir.DataType.FLOAT16, ir.DataType.BFLOAT16)
_LARGEST_HEAD = 512


class Refusal(Exception):
    """Why a node stays as it is."""


def require(condition: object, reason: str) -> None:
    if not condition:
        raise Refusal(reason)


class RewriterGraph(Graph):
    """Builds a rule's replacement."""

    def __init__(self, op: Any, shapes: Shapes) -> None:
        self._op, self._shapes = op, shapes

    def node(
        self,
        op_type: str,
        inputs: Sequence[Value],
        attributes: Mapping[str, Any],
        *,
        domain: str = "",
        outputs: int = 1,
    ) -> Sequence[Value]:
        assert outputs == 1
        typed = {name: ir_attribute(name, value) for name, value in attributes.items()}
        where = {"_domain": domain, "_version": VERSION} if domain else {}
        return [getattr(self._op, op_type)(*inputs, **typed, **where)]

    def dtype(self, value: Value) -> int | None:
        return self._shapes.dtype(value)

    def size(self, value: Value, axis: int) -> int | None:
        size = (self._shapes.of(value) or [None] * 4)[axis]
        return size if isinstance(size, int) else None


class Rule(rewriter.RewriteRuleClassBase, abc.ABC):
    """`plan` raises a Refusal or returns what `build` needs. `reasons` gets the verdict."""

    def __init__(self, shapes: Shapes, reasons: dict[ir.Node, str | None]) -> None:
        super().__init__(remove_nodes=False)
        self.shapes, self._reasons = shapes, reasons

    @abc.abstractmethod
    def subject(self, root: ir.Node) -> ir.Node | None:
        """The node to report on, if this match is a candidate at all."""

    @abc.abstractmethod
    def plan(self, root: ir.Node) -> Any: ...

    @abc.abstractmethod
    def build(self, g: Graph, plan: Any) -> Sequence[Value]: ...

    def check(self, context: Any, /, *_: Any, **__: Any) -> rewriter.MatchResult:  # type: ignore[override]
        self._root, result = context.root, rewriter.MatchResult()
        if (subject := self.subject(self._root)) not in self._reasons:
            return result.fail()
        assert subject is not None
        try:
            self._plan = self.plan(self._root)
        except Refusal as refusal:
            self._reasons[subject] = str(refusal)
            return result.fail(str(refusal))
        self._reasons[subject] = None
        return result

    def rewrite(self, op: Any, *_: Any, **__: Any) -> Any:
        results = self.build(RewriterGraph(op, self.shapes), self._plan)
        for new, old in zip(results, self._root.outputs, strict=False):
            self.shapes.inherit(new, old)
        return results[0] if len(results) == 1 else tuple(results)

    def require_supported(
        self, values: Sequence[ir.Value | None], head_sizes: Sequence[Size]
    ) -> None:
        types = {self.shapes.dtype(value) for value in values}
        require(None not in types, "the types of q, k and v are not known")
        require(len(types) == 1, "q, k and v differ in type")
        (dtype,) = types
        require(dtype in _TYPES, f"its type is {dtype}, not float32, float16 or bfloat16")
        require(
            not any(isinstance(size, int) and size > _LARGEST_HEAD for size in head_sizes),
            f"its head size is over {_LARGEST_HEAD}",
        )
