"""Brings a file of an older opset to the one that our nodes need, with ONNX's own converter."""

import onnx
import onnx.version_converter
import onnx_ir as ir
from onnx_ir.passes import common

from onnx_ops.fusion.rule import Refusal, require
from onnx_ops.graph import files
from onnx_ops.ops.table import OLDEST_FUSED_OPSET

_LARGEST_HANDED_OVER = 1024  # bytes. Shapes and axes, which the converter may read, are smaller

# Each of these changed its meaning at this opset, which the converter ignores before onnx 1.24.
_REDEFINED_AT = {"Hardmax": 13, "Resize": 11, "Upsample": 11}


def upgraded(model: ir.Model) -> ir.Model:
    """A copy that shares the weights, and has its Softmax nodes in the same order; or a Refusal."""
    opset = model.opset_imports.get("", 0)
    cannot = f"the file's opset is {opset}, and cannot be converted to {OLDEST_FUSED_OPSET}"
    require(not model.functions, f"{cannot} with its functions; run `te-softmax inline` first")
    if tuple(map(int, onnx.__version__.split(".")[:2])) < (1, 24):
        for node in model.graph.all_nodes():
            require(
                opset >= _REDEFINED_AT.get(node.op_type, 0),
                f"{cannot} with its {node.op_type} node; run `pip install 'onnx>=1.24'`",
            )

    # The converter takes at most 2 GB, so it gets a numbered reference in place of each weight.
    weights: list[ir.TensorProtocol] = []

    def set_aside(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
        if tensor.nbytes <= _LARGEST_HANDED_OVER or tensor.dtype == ir.DataType.STRING:
            return files.in_memory(tensor)
        weights.append(tensor)
        shape, name = ir.Shape(tensor.shape.numpy()), tensor.name or ""
        return ir.ExternalTensor(str(len(weights) - 1), 0, 0, tensor.dtype, shape=shape, name=name)

    def put_back(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
        return (
            weights[int(str(tensor.location))] if isinstance(tensor, ir.ExternalTensor) else tensor
        )

    light = model.clone()
    files.replace_tensors(light, set_aside)
    if light.ir_version < 4:  # which lists every weight as an input, though none can be fed
        common.RemoveInitializersFromInputsPass()(light)
        light.ir_version = 4
    try:
        proto = onnx.version_converter.convert_version(ir.to_proto(light), OLDEST_FUSED_OPSET)
    except Exception as error:  # its exceptions share no base class
        raise Refusal(f"{cannot}: {str(error).rpartition('failed: ')[2].strip()}") from None
    copy = ir.from_proto(proto)
    files.replace_tensors(copy, put_back)
    for output, declared in zip(copy.graph.outputs, model.graph.outputs, strict=True):
        output.shape = declared.shape  # the converter makes up names for the axes
    return copy
