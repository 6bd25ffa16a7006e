"""Makes a half-precision graph compute in float32, from the same weights."""

import onnx_ir as ir

_HALVES = (ir.DataType.FLOAT16, ir.DataType.BFLOAT16)
_FLOAT = ir.DataType.FLOAT


def widen(model: ir.Model) -> None:
    """Its inputs and outputs become float32 too. A weight is cast when it is needed."""
    graph = model.graph
    for node in list(graph):
        if node.op_type == "Cast" and node.attributes.get_int("to") in _HALVES:
            node.attributes["to"] = ir.AttrInt64("to", _FLOAT)
        is_constant = node.op_type in ("Constant", "ConstantOfShape")
        tensor = node.attributes.get_tensor("value") if is_constant else None
        if tensor is not None and tensor.dtype in _HALVES:
            wide = ir.tensor(tensor.numpy().astype("float32"))
            node.attributes["value"] = ir.AttrTensor("value", wide)
        for value in node.outputs:
            if value.dtype in _HALVES:
                value.dtype = _FLOAT
    for value in graph.inputs:
        if value.dtype in _HALVES:
            value.dtype = _FLOAT
    for weight in graph.initializers.values():
        if weight.const_value is not None and weight.const_value.dtype in _HALVES:
            for count, (reader, index) in enumerate(list(weight.uses())):
                cast = ir.node("Cast", [weight], {"to": _FLOAT})
                cast.outputs[0].name = f"{weight.name}.wide.{count}"
                reader.replace_input_with(index, cast.outputs[0])
                reader.prepend(cast)
