"""GPT-2's decode step as an expert would build it in ONNX Runtime."""

from typing import Any

import torch
from torch import Tensor

from harness.timing import Call
from onnx_ops.graph.patterns import MICROSOFT
from peers.builder import Builder


def hand_built_step(model: Any, last: Tensor, past: list[Tensor], logits: Tensor) -> Call:
    """GroupQueryAttention with its cache in place, under a CUDA graph, with no shape arithmetic.

    It starts from the embedded token and ends at the logits.
    """
    body, heads, cached = model.transformer, model.config.n_head, past[0].shape[2]
    inputs = {
        "x": (body.wte(last) + body.wpe.weight[cached]).detach(),
        "lengths": torch.full((len(last),), cached, dtype=torch.int32, device=last.device),
        "total": torch.tensor([cached + 1], dtype=torch.int32),
    }
    outputs = {"logits": logits}
    for i, t in enumerate(past):
        inputs[f"past{i}"] = outputs[f"present{i}"] = torch.nn.functional.pad(t, (0, 0, 0, 1))

    g, x = Builder(), "x"
    for i, block in enumerate(body.h):
        qkv = g.thirds(g.linear(g.norm(x, block.ln_1), block.attn.c_attn))
        attended = g.add(
            "GroupQueryAttention",
            [*qkv, f"past{2 * i}", f"past{2 * i + 1}", "lengths", "total"],
            [f"attended{i}", f"present{2 * i}", f"present{2 * i + 1}"],
            domain=MICROSOFT,
            num_heads=heads,
            kv_num_heads=heads,
        )
        x = g.op("Add", x, g.linear(attended, block.attn.c_proj))
        wide = g.op("Gelu", g.linear(g.norm(x, block.ln_2), block.mlp.c_fc), approximate="tanh")
        x = g.op("Add", x, g.linear(wide, block.mlp.c_proj))
    g.add("MatMul", [g.norm(x, body.ln_f), g.weight(model.lm_head.weight.T)], ["logits"])
    return g.bound(inputs, outputs, enable_cuda_graph="1")
