"""The fallback that fused nodes carry: one model-local function of standard operators per type."""

from collections import defaultdict
from collections.abc import Sequence

import onnx
import onnx_ir as ir
from onnx_ir.passes import common

from onnx_ops.graph import files
from onnx_ops.graph.builder import Attribute, IrGraph, Ref
from onnx_ops.ops.schema import warn_that_invariance_is_lost
from onnx_ops.ops.table import ALL_VARIANTS, DOMAIN, OLDEST_FUSED_OPSET, VERSION

_FUNCTIONS_IR_VERSION = 8


def fused_nodes(model: ir.Model) -> list[ir.Node]:
    graphs = [model.graph, *(function.graph for function in model.functions.values())]
    return [node for graph in graphs for node in graph.all_nodes() if node.domain == DOMAIN]


def _function(op_type: str, callers: Sequence[ir.Node], opset: int) -> ir.Function:
    """Gives the callers the attributes that they lack, and leaves out a step that none needs."""
    if op_type not in ALL_VARIANTS:
        raise ValueError(
            f"the model uses {DOMAIN}.{op_type}, which this version lacks; upgrade te-softmax"
        )
    operator, given = ALL_VARIANTS[op_type]
    if foreign := {name for node in callers for name in node.attributes} - set(operator.neutral):
        raise ValueError(
            f"{DOMAIN}.{op_type} has no attribute {min(foreign)!r}; remove it from the node, or "
            "upgrade te-softmax if a later version wrote the model"
        )
    attributes: dict[str, Attribute] = {}
    declared = []
    for name, neutral in operator.neutral.items():
        off = ir.convenience.convert_attribute(name, neutral)
        values = [node.attributes.setdefault(name, off).value for node in callers]
        is_off = all((tuple(v) if isinstance(v, Sequence) else v) == neutral for v in values)
        attributes[name] = neutral if is_off else Ref(name, off.type)
        declared.append(ir.Attr(name, off.type, None))

    nodes: list[ir.Node] = []
    inputs = {name: ir.Value(name=name) for name in operator.input_names(given)}
    outputs = operator.lower(IrGraph(nodes, opset), inputs, attributes)
    for value, name in zip(outputs, operator.outputs, strict=True):
        value.name = name
    body = ir.Graph(list(inputs.values()), outputs, nodes=nodes, opset_imports={"": opset})
    return ir.Function(DOMAIN, op_type, graph=body, attributes=declared)


def add_functions(model: ir.Model) -> None:
    """Gives every fused node in `model` its function."""
    callers = defaultdict(list)
    for node in fused_nodes(model):
        callers[node.op_type].append(node)
    if not callers:
        return
    opset = model.opset_imports.setdefault("", OLDEST_FUSED_OPSET)
    if opset < OLDEST_FUSED_OPSET:
        raise ValueError(
            f"opset_version is {opset}; fused nodes need {OLDEST_FUSED_OPSET} or later"
        )
    for op_type, nodes in callers.items():
        function = _function(op_type, nodes, opset)
        model.functions[function.identifier()] = function
    model.opset_imports[DOMAIN] = VERSION
    model.ir_version = max(model.ir_version, _FUNCTIONS_IR_VERSION)


def inline_in_place(model: ir.Model) -> None:
    add_functions(model)
    if any(node.attributes.get_int("invariant", 0) for node in fused_nodes(model)):
        warn_that_invariance_is_lost()
    common.InlinePass()(model)
    common.RemoveUnusedOpsetsPass()(model)


def inline(model: onnx.ModelProto) -> onnx.ModelProto:
    """A copy of `model` with every function expanded, so that only standard operators remain."""
    copy = files.from_proto(model)
    inline_in_place(copy)
    return ir.to_proto(copy)
