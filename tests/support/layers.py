"""The linear, norm and rotary nodes of a tuned model, with their meaning in plain PyTorch."""

from dataclasses import dataclass

import onnx_ir as ir
import torch
from torch.nn import functional

from onnx_ops.graph.builder import IrGraph
from onnx_ops.ops.functions import add_functions
from onnx_ops.ops.linear import (
    GATED_LINEAR,
    HEAD,
    JOINT_GATED_LINEAR,
    LINEAR,
    STACKED_LINEAR,
    Activation,
)
from onnx_ops.ops.lookup import INT8_LOOKUP, LOOKUP
from onnx_ops.ops.norm import NORM
from onnx_ops.ops.quantised_linear import with_bits
from onnx_ops.ops.rotate import ROTATE
from te_softmax._runtime.abi import ONNX_TYPES

EPSILON = 1e-5
ACTIVATIONS = {
    Activation.IDENTITY: lambda x: x,
    Activation.RELU: functional.relu,
    Activation.GELU: functional.gelu,
    Activation.GELU_TANH: lambda x: functional.gelu(x, approximate="tanh"),
    Activation.SILU: functional.silu,
}


def model_of(calls):
    """Nodes side by side, from (operator, tensors by name, attributes, the result's type)."""
    nodes, inputs, outputs = [], [], []
    for operator, tensors, attributes, dtype in calls:
        values = {
            name: ir.val(f"x{len(inputs) + i}", ir.DataType(ONNX_TYPES[t.dtype]))
            for i, (name, t) in enumerate(tensors.items())
        }
        inputs += values.values()
        for out in operator.emit(IrGraph(nodes, 18), values, attributes, fused=True):
            out.name, out.dtype = f"y{len(outputs)}", ir.DataType(ONNX_TYPES[dtype])
            outputs.append(out)
    graph = ir.Graph(inputs, outputs, nodes=nodes, opset_imports={"": 18}, name="layers")
    add_functions(model := ir.Model(graph, ir_version=10))
    return ir.to_proto(model).SerializeToString()


def norm_weights(kind, width):
    rows = [1 + torch.randn(width) / 4, *([torch.randn(width)] if kind == "layer" else [])]
    return torch.stack(rows)


def normed(x, weights, centred):
    wide = x.to(weights.dtype)
    wide = wide - wide.mean(-1, keepdim=True) if centred else wide
    wide = wide * (wide.square().mean(-1, keepdim=True) + EPSILON).rsqrt()
    return (wide * weights[0] + weights[1:].sum(0)).to(x.dtype)


@dataclass(frozen=True)
class Norm:
    width: int
    kind: str  # rms, layer, or centred, which is a layer norm with no shift
    residual: bool = False
    operator = NORM

    @property
    def attributes(self):
        return {"epsilon": EPSILON, "centred": int(self.kind != "rms")}

    def constants(self, dtype):
        return {"norm": norm_weights(self.kind, self.width)}

    def rows(self, count, dtype):
        names = ["x", *(["residual"] if self.residual else [])]
        return {name: (3 + 2 * torch.randn(1, count, self.width)).to(dtype) for name in names}

    def result(self, x, norm, residual=0):
        return normed(x, norm, self.kind != "rms") + residual


@dataclass(frozen=True)
class Linear:
    width: int
    columns: tuple[int, ...]  # of one weight, a gate and its partner, or q, k and v
    norm: str | None = None
    bias: bool = False
    activation: Activation = Activation.IDENTITY
    residual: bool = False
    is_head: bool = False
    is_joint: bool = False  # its one weight is a gate and its partner
    bits: int | None = None

    @property
    def operator(self):
        return with_bits(self._plain, self.bits)

    @property
    def _plain(self):
        if self.is_head or self.is_joint:
            return HEAD if self.is_head else JOINT_GATED_LINEAR
        return (LINEAR, GATED_LINEAR, STACKED_LINEAR)[len(self.columns) - 1]

    @property
    def attributes(self):
        activation = {"activation": int(self.activation)} if self.activation else {}
        return (Norm(self.width, self.norm).attributes if self.norm else {}) | activation

    def constants(self, dtype):
        tensors = {}
        for name, columns in zip(self._plain.inputs[1:], self.columns, strict=True):
            parts = self._weight(columns, dtype).items()
            tensors |= {name + end: t.T.contiguous() if self.is_head else t for end, t in parts}
        if self.norm:
            tensors["norm"] = norm_weights(self.norm, self.width)
        if self.bias:
            tensors["bias"] = torch.randn(sum(self.columns)).to(
                torch.float32 if self.is_head else dtype
            )
        return tensors

    def _weight(self, columns, dtype):
        if not self.bits:
            return {"": (torch.randn(self.width, columns) / self.width**0.5).to(dtype)}
        blocks = -(-self.width // 32)
        scales = (2 * (1 + torch.rand(blocks, columns)) / 2**self.bits / self.width**0.5).to(dtype)
        if self.bits == 8:
            values = torch.randint(-128, 128, (self.width, columns), dtype=torch.int8)
            return {"": values, "_scales": scales}
        values, zeros = (torch.randint(256, (n, columns // 2)).byte() for n in (self.width, blocks))
        return {"": values, "_scales": scales, "_zeros": zeros}

    def _widened(self, name, parts):
        def each(blocks):
            return blocks.repeat_interleave(32, 0)[: self.width]

        def unpacked(pairs):
            return torch.stack([pairs % 16, pairs // 16], -1).flatten(1).int()

        values, scales, zeros = (parts.get(name + end) for end in ("", "_scales", "_zeros"))
        if self.is_head:
            values, scales = values.T, scales if scales is None else scales.T
        if zeros is not None:
            values = unpacked(values) - each(unpacked(zeros))
        return values if scales is None else values.to(scales.dtype) * each(scales)

    def rows(self, count, dtype):
        widths = {"x": self.width} | ({"residual": self.columns[0]} if self.residual else {})
        return {name: (0.5 + torch.randn(1, count, n)).to(dtype) for name, n in widths.items()}

    def result(self, x, norm=None, bias=0, residual=0, **parts):
        weights = [self._widened(name, parts) for name in self._plain.inputs[1:]]
        x = x if norm is None else normed(x, norm, self.norm != "rms")
        products = torch.cat([x @ weight for weight in weights], -1)
        if self.is_head:
            return products.to(torch.promote_types(x.dtype, torch.float32)) + bias
        first, *up = (products + bias).chunk(2 if len(weights) == 2 or self.is_joint else 1, -1)
        return ACTIVATIONS[self.activation](first) * (up[0] if up else 1) + residual


@dataclass(frozen=True)
class Rotate:
    heads: tuple[int, int, int]
    size: int
    turned: int
    norms: bool = False
    interleaved: bool = False
    operator = ROTATE

    @property
    def attributes(self):
        counts = {"q_heads": self.heads[0], "k_heads": self.heads[1]}
        return counts | {"epsilon": EPSILON, "interleaved": int(self.interleaved)}

    def constants(self, dtype):
        angles = 7 * torch.rand(50, self.turned // 2)
        tensors = {"angles": torch.cat([angles.cos(), angles.sin()], 1)}
        tensors["sources"] = torch.randperm(sum(self.heads)).int()
        return tensors | ({"norms": 1 + torch.randn(2, self.size) / 4} if self.norms else {})

    def rows(self, count, dtype):
        x = torch.randn(1, count, sum(self.heads) * self.size).to(dtype)
        return {"x": x, "positions": torch.randint(50, (1, count))}

    def result(self, x, angles, positions, sources, norms=None):
        *turned, v = x.unflatten(-1, (-1, self.size))[:, :, sources].split(self.heads, -2)
        half = self.turned // 2
        cos, sin = angles[positions].to(x.dtype).unsqueeze(-2).split([half, half], -1)
        ends = slice(half), slice(half, self.turned)
        first, second = (slice(n, self.turned, 2) for n in (0, 1)) if self.interleaved else ends
        for i, heads in enumerate(turned):
            heads = heads.clone() if norms is None else normed(heads, norms[i : i + 1], False)
            a, b = heads[..., first], heads[..., second]
            heads[..., first], heads[..., second] = a * cos - b * sin, b * cos + a * sin
            turned[i] = heads
        return torch.cat([*turned, v], -2).flatten(-2)


@dataclass(frozen=True)
class Lookup:
    width: int
    in_8_bits: bool = False
    residual_batch: int = 0
    zero_row: bool = False

    @property
    def operator(self):
        return INT8_LOOKUP if self.in_8_bits else LOOKUP

    @property
    def attributes(self):
        return {"zero_row": int(self.zero_row)}

    def constants(self, dtype):
        if not self.in_8_bits:
            return {"table": torch.randn(50, self.width).to(dtype)}
        table = torch.randint(-128, 128, (50, self.width), dtype=torch.int8)
        return {"table": table, "scales": (torch.rand(50, -(-self.width // 32)) / 50).to(dtype)}

    def rows(self, count, dtype):
        kind = torch.int32 if self.zero_row else torch.int64
        tensors = {"indices": torch.randint(-50, 50 + self.zero_row, (1, count), dtype=kind)}
        if self.residual_batch:
            tensors["residual"] = torch.randn(self.residual_batch, count, self.width).to(dtype)
        return tensors

    def result(self, table, indices, scales=None, residual=0):
        if scales is not None:
            table = table * scales.repeat_interleave(32, 1)[:, : self.width]
        return functional.pad(table, (0, 0, int(self.zero_row), 0))[indices] + residual


LAYERS = {
    "lookup": Lookup(8),
    "lookup-added": Lookup(776, residual_batch=3),
    "lookup-padded": Lookup(72, zero_row=True),
    "lookup-int8": Lookup(200, in_8_bits=True, residual_batch=1),
    "smallest": Linear(8, (8,)),
    "ragged": Linear(200, (136,), "layer", True, Activation.GELU, True),
    "gelu": Linear(200, (136,), "layer", True, Activation.GELU),
    "qkv": Linear(768, (776,), "layer", True),
    "down": Linear(3080, (192,), bias=True, residual=True),
    "relu": Linear(72, (520,), "centred", activation=Activation.RELU),
    "unsplit": Linear(392, (8456,), "rms", True, Activation.GELU_TANH),
    "widest-norm": Linear(4096, (64,), "rms"),
    "gated": Linear(1032, (328, 328), "rms", activation=Activation.SILU),
    "gated-biased": Linear(40, (72, 72), bias=True, activation=Activation.GELU_TANH),
    "gated-joint": Linear(136, (208,), "rms", True, Activation.SILU, is_joint=True),
    "stacked": Linear(2048, (256, 64, 64), "rms"),
    "stacked-ragged": Linear(136, (96, 24, 40), "layer", True),
    "head": Linear(520, (1001,), "rms", is_head=True),
    "head-biased": Linear(64, (9003,), "layer", True, is_head=True),
    "int8": Linear(200, (144,), "layer", True, Activation.GELU, True, bits=8),
    "int8-down": Linear(3104, (192,), residual=True, bits=8),
    "int8-gated": Linear(1032, (336, 336), "rms", activation=Activation.SILU, bits=8),
    "int8-stacked": Linear(2048, (256, 48, 80), "rms", True, bits=8),
    "int8-joint": Linear(64, (224,), activation=Activation.SILU, is_joint=True, bits=8),
    "int8-head": Linear(576, (1001,), "rms", is_head=True, bits=8),
    "int8-head-biased": Linear(64, (9003,), "layer", True, is_head=True, bits=8),
    "int4": Linear(200, (160,), "layer", True, Activation.GELU, True, bits=4),
    "int4-smallest": Linear(8, (32,), bits=4),
    "int4-down": Linear(3104, (192,), residual=True, bits=4),
    "int4-unsplit": Linear(392, (8480,), "rms", activation=Activation.RELU, bits=4),
    "int8-wide": Linear(64, (4352, 4352), activation=Activation.SILU, bits=8),
    "int4-gated": Linear(1032, (352, 352), "rms", activation=Activation.SILU, bits=4),
    "int4-stacked": Linear(2048, (256, 32, 96), "rms", True, bits=4),
    "int4-joint": Linear(136, (192,), "rms", True, Activation.SILU, is_joint=True, bits=4),
    "norm-narrow": Norm(8, "rms"),
    "norm-layer": Norm(776, "layer", residual=True),
    "norm-widest": Norm(8192, "centred"),
    "rotate": Rotate((4, 2, 2), 64, 64),
    "rotate-16": Rotate((3, 1, 0), 16, 16, norms=True),
    "rotate-part": Rotate((9, 3, 3), 80, 48, norms=True),
    "rotate-nothing": Rotate((2, 2, 2), 24, 0),
    "rotate-neighbours": Rotate((4, 1, 1), 256, 64, interleaved=True),
}
