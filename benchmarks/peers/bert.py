"""BERT as an expert would build it in ONNX Runtime."""

from typing import Any

import torch
from torch import Tensor

from harness.timing import Call
from onnx_ops.graph.patterns import MICROSOFT
from peers.builder import Builder


def hand_built(model: Any, inputs: dict[str, Tensor], out: Tensor, one_product: bool) -> Call:
    """q, k and v come from one product that is split, or from three whose biases the node adds."""
    g, table = Builder(), model.embeddings
    parts = table.word_embeddings, table.position_embeddings, table.token_type_embeddings
    weights = [*(part.weight for part in parts), table.LayerNorm.weight, table.LayerNorm.bias]
    x = g.add(
        "EmbedLayerNormalization",
        ["ids", "types", *map(g.weight, weights)],
        ["embedded", "unused"],
        domain=MICROSOFT,
        epsilon=table.LayerNorm.eps,
    )
    for layer in model.encoder.layer:
        own = layer.attention.self
        projections = own.query, own.key, own.value
        bias = g.weight(torch.cat([part.bias for part in projections]))
        if one_product:
            stacked = g.weight(torch.cat([part.weight for part in projections]).T)
            qkv = [*g.thirds(g.op("Add", g.op("MatMul", x, stacked), bias)), ""]
        else:
            qkv = [*(g.product(x, part) for part in projections), bias]
        heads = model.config.num_attention_heads
        attended = g.op("MultiHeadAttention", *qkv, "lengths", domain=MICROSOFT, num_heads=heads)
        after = layer.attention.output
        x = g.norm(g.op("Add", g.linear(attended, after.dense), x), after.LayerNorm)
        dense = layer.intermediate.dense
        wide = g.op("BiasGelu", g.product(x, dense), g.weight(dense.bias), domain=MICROSOFT)
        x = g.norm(g.op("Add", g.linear(wide, layer.output.dense), x), layer.output.LayerNorm)
    return g.bound(inputs, {x: out})
