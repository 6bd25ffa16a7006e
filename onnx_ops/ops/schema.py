"""How an operator declares its inputs and attributes, and the node types that follow from them."""

import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

from onnx_ops.graph.builder import BOOL, Attributes, Graph, Value

DOMAIN = "te_softmax"
BROADCAST = "..."  # the axes of an input that lines up with the scores from the right

Inputs = Mapping[str, Value]
Shape = list[int | str | None] | None  # None is an unknown size or rank, and a text a named size
Shapes = Mapping[str, Shape]


class Input(NamedTuple):
    """Sharding can divide the `axes` that are named batch, heads and key_heads.

    A `prefix` makes it optional. One function body cannot serve an input both present and absent,
    so a node that has the input has the prefix in its type.
    """

    name: str
    axes: str
    prefix: str = ""
    cast: int | None = None  # the element type that a node takes it in
    written: bool = False


class Option(NamedTuple):
    """An attribute. A node that lacks it means the default, which should switch it off."""

    name: str
    default: bool | int | float | tuple[int, ...]


MASK = Input("mask", BROADCAST, prefix="Masked", cast=BOOL)
BIAS = Input("bias", BROADCAST, prefix="Biased")
# A promise that no node computes any input but the first and `residual`. It changes no result.
OVERLAPS = Option("overlaps", False)


def warn_that_invariance_is_lost() -> None:
    warnings.warn(
        "standard ONNX operators cannot keep invariant=True: the results are right to rounding, "
        "but a row's bits may depend on the rest of its call. To keep it, write the file with "
        "te_softmax.export, and run it with our library",
        stacklevel=3,
    )


class Operator:
    """New `arguments` go last: nodes and torch operators take them in this order."""

    def __init__(
        self,
        base_name: str,
        arguments: Sequence[Input | Option],
        lower: Callable[[Graph, Inputs, Attributes], list[Value]],
        shapes: Callable[[Shapes], list[Shape]],
        outputs: tuple[str, ...] = ("out",),
    ) -> None:
        self.base_name, self.arguments, self.outputs = base_name, arguments, outputs
        self.lower, self.shapes = lower, shapes
        self.tensors = [a for a in arguments if isinstance(a, Input)]
        self.inputs = tuple(a.name for a in self.tensors if not a.prefix)
        self.optional = tuple(a.name for a in self.tensors if a.prefix)
        self.caches = tuple(a.name for a in self.tensors if a.written)  # outputs 1 on
        self.neutral: dict[str, Any] = {
            a.name: int(a.default) if isinstance(a.default, bool) else a.default
            for a in arguments
            if isinstance(a, Option)
        }

    def name(self, given: Collection[str]) -> str:
        """The type of a node with these optional inputs."""
        return "".join(a.prefix for a in self.tensors if a.name in given) + self.base_name

    def input_names(self, given: Collection[str]) -> tuple[str, ...]:
        return self.inputs + tuple(name for name in self.optional if name in given)

    def typed_like(self, inputs: Sequence[Value]) -> list[Value]:
        """For each output but an lse, the one of a node's inputs whose type it has."""
        return [inputs[0], *(inputs[self.inputs.index(name)] for name in self.caches)]

    def emit(
        self, g: Graph, inputs: Mapping[str, Value | None], attributes: Attributes, *, fused: bool
    ) -> Sequence[Value]:
        """Adds this operator to a graph, as one node or as standard operators."""
        given = {name: value for name, value in inputs.items() if value is not None}
        attributes = {**self.neutral, **attributes}
        if not fused:
            if attributes.get("invariant"):
                warn_that_invariance_is_lost()
            return self.lower(g, given, attributes)
        for a in self.tensors:
            if a.cast and a.name in given:
                given[a.name] = g.cast(given[a.name], a.cast)
        ordered = [given[name] for name in self.input_names(given)]
        return g.node(
            self.name(given), ordered, attributes, domain=DOMAIN, outputs=len(self.outputs)
        )
