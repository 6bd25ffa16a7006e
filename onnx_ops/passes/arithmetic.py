"""Follows the arithmetic that exporters do on short vectors of sizes, some of which are names."""

from collections.abc import Sequence

import onnx_ir as ir

Size = int | str | None  # a number, the name of a dynamic axis, or unknown


def _element(op_type: str, *operands: Size) -> Size:
    match op_type, *operands:
        case "Where", int(condition), a, b:
            return a if condition else b
        case "Equal", int(a), int(b):
            return int(a == b)
        case "Equal", str(), int(b) if b < 0:
            return 0
        case "Add", int(a), int(b):
            return a + b
        case "Sub", int(a), int(b):
            return a - b
        case "Mul", int(a), int(b):
            return a * b
        case "Div", int(a), int(b) if a >= 0 and b > 0:
            return a // b
    return None


def evaluate(node: ir.Node, operands: Sequence[list[Size]], length: int) -> list[Size] | None:
    """The `length` elements of a node's result, if they can be told. True counts as 1."""
    match node.op_type, *operands:
        case "Squeeze" | "Unsqueeze" | "Identity" | "Reshape", sizes, *_:
            return list(sizes)
        case "Cast", sizes if node.attributes.get_int("to") == ir.DataType.INT64:
            return list(sizes)
        case "Concat", *parts:
            return [size for part in parts for size in part]
        case "Gather", sizes, indices:
            fit = [i for i in indices if isinstance(i, int) and -len(sizes) <= i < len(sizes)]
            return [sizes[i] for i in fit] if fit == indices else None
        case ("Slice", sizes, [int(start)], [int(end)], *rest) if rest[1:] in ([], [[1]]):
            return list(sizes[start:end])
        case "ConstantOfShape", _:
            value = node.attributes.get_tensor("value")
            is_size = value is not None and value.dtype == ir.DataType.INT64
            return [int(value.numpy().item())] * length if value is not None and is_size else None
        case "Where" | "Equal" | "Add" | "Sub" | "Mul" | "Div", *_:
            columns = (sizes * length if len(sizes) == 1 else sizes for sizes in operands)
            return [_element(node.op_type, *row) for row in zip(*columns, strict=True)]
    return None
