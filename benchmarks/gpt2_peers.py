"""GPT-2's decode step as others would run it in ONNX Runtime, with every tensor left on the GPU."""

from pathlib import Path
from typing import Any

import onnx
import torch
import transformers
from onnx import helper
from torch import Tensor

import onnx_ops
from harness import ONNX_TYPES, Call, bound_run
from ort_nodes import MICROSOFT, OPSETS, declared


class _Step(torch.nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, input_ids: Tensor, *past: Tensor) -> tuple[Tensor, ...]:
        cache = transformers.DynamicCache(list(zip(past[::2], past[1::2], strict=True)))
        logits = self.model(input_ids, cache, use_cache=True).logits
        return logits, *(t for layer in cache.layers for t in (layer.keys, layer.values))


def export_opset_23(model: Any, path: Path) -> Path:
    """Batch and cache length are dynamic, as generation needs; the single new token is fixed."""
    config = model.config
    shape = (2, config.n_head, 7, config.n_embd // config.n_head)
    past = [torch.zeros(shape, dtype=model.dtype) for _ in range(2 * config.n_layer)]
    torch.onnx.export(
        _Step(model).eval(),
        (torch.zeros(2, 1, dtype=torch.int64), *past),
        path,
        opset_version=23,
        verbose=False,
        dynamic_shapes=({0: "batch"}, tuple({0: "batch", 2: "past"} for _ in past)),
    )
    return path


def opset_23_step(path: Path, last: Tensor, past: list[Tensor], logits: Tensor) -> Call:
    session = onnx_ops.session(path, device="cuda", fused=False)
    present = [t.new_empty(*t.shape[:2], t.shape[2] + 1, t.shape[3]) for t in past]
    inputs = zip((arg.name for arg in session.get_inputs()), [last, *past], strict=True)
    outputs = zip((arg.name for arg in session.get_outputs()), [logits, *present], strict=True)
    return bound_run(session, dict(inputs), dict(outputs))


class _Builder:
    def __init__(self) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.weights: list[onnx.TensorProto] = []

    def weight(self, t: Tensor) -> str:
        name, raw = f"w{len(self.weights)}", t.detach().contiguous().view(torch.uint8).cpu().numpy()
        self.weights.append(
            helper.make_tensor(name, ONNX_TYPES[t.dtype], t.shape, raw.tobytes(), raw=True)
        )
        return name

    def add(self, op_type: str, inputs: list[str], outputs: list[str], **attributes: Any) -> str:
        self.nodes.append(helper.make_node(op_type, inputs, outputs, **attributes))
        return outputs[0]

    def op(self, op_type: str, *inputs: str, **attributes: Any) -> str:
        return self.add(op_type, list(inputs), [f"t{len(self.nodes)}"], **attributes)

    def linear(self, x: str, layer: Any) -> str:
        return self.op(
            "Add", self.op("MatMul", x, self.weight(layer.weight)), self.weight(layer.bias)
        )

    def norm(self, x: str, layer: Any) -> str:
        return self.op("LayerNormalization", x, self.weight(layer.weight), self.weight(layer.bias))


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

    g, x = _Builder(), "x"
    for i, block in enumerate(body.h):
        qkv = [f"{name}{i}" for name in "qkv"]
        g.add(
            "Split",
            [g.linear(g.norm(x, block.ln_1), block.attn.c_attn)],
            qkv,
            axis=-1,
            num_outputs=3,
        )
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

    graph = helper.make_graph(g.nodes, "gpt2", declared(inputs), declared(outputs), g.weights)
    session = onnx_ops.session(
        helper.make_model(graph, ir_version=10, opset_imports=OPSETS).SerializeToString(),
        device="cuda",
        fused=False,
        provider_options={"enable_cuda_graph": "1"},
    )
    return bound_run(session, inputs, outputs)
