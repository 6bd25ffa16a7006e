"""`fuse` on attention that torch's exporters wrote as separate operators."""

import math

import onnx
import pytest
import torch
import transformers
from torch.nn.functional import scaled_dot_product_attention as sdpa

from support.fusion import assert_equal_results, check_stock_export, fused
from support.models import tiny, tiny_gpt2
from support.paths import export

LOWEST = torch.finfo(torch.float32).min
DYNAMIC = [
    {0: "batch", 2: "queries"},
    *[{0: "batch", 2: "keys"}] * 2,
    {0: "batch", 2: "queries", 3: "keys"},
]


def inputs(batch, queries, keys):
    mask = torch.rand(batch, 1, queries, keys) < 0.7
    mask[..., 0], mask[0, 0, 0] = True, False
    return [*(torch.randn(batch, 2, n, 8) for n in (queries, keys, keys)), mask]


def attended(scores, v):
    return scores.softmax(-1) @ v


FUSED = {
    "sdpa": lambda q, k, v, m: sdpa(q, k, v, m),
    "sdpa, causal": lambda q, k, v, m: sdpa(q, k, v, is_causal=True, scale=0.4),
    "added": lambda q, k, v, m: attended(torch.where(m, 0, -1e4) + q @ k.transpose(2, 3) / 3, v),
    "lowest": lambda q, k, v, m: attended(torch.where(m, q @ k.transpose(2, 3) * -0.3, LOWEST), v),
    "bias, then lowest": lambda q, k, v, m: attended(
        (q @ k.transpose(2, 3) + m * 2.0).masked_fill(m, LOWEST), v
    ),
    "lowest, then bias": lambda q, k, v, m: attended(
        (q @ k.transpose(2, 3)).masked_fill(m, LOWEST) + m * LOWEST / 1e8, v
    ),
    "infinite": lambda q, k, v, m: attended(
        ((q * 0.3) @ k.transpose(2, 3)).masked_fill(~(m | ~m.any(-1, True)), -math.inf), v
    ),
    "one key head": lambda q, k, v, m: attended(q @ k[:, :1].transpose(2, 3), v[:, :1]),
}
LEFT = {
    "can leave them some weight": lambda q, k, v, m: attended(
        (q @ k.transpose(2, 3)).masked_fill(m, -1e4), v
    ),
    "mask is scaled": lambda q, k, v, m: attended((q @ k.transpose(2, 3) + m * 5.0) * 0.5, v),
    "not over the last axis": lambda q, k, v, m: (q @ k.transpose(2, 3)).softmax(2) @ v,
    "also used elsewhere": lambda q, k, v, m: ((w := (q @ k.transpose(2, 3)).softmax(-1)) @ v, w),
    "no fixed scale": lambda q, k, v, m: attended(q @ k.transpose(2, 3) * m, v),
    "only scaled and masked": lambda q, k, v, m: attended((q @ k.transpose(2, 3)).tanh(), v),
    "straight to a MatMul": lambda q, k, v, m: ((q @ k.transpose(2, 3)).softmax(-1) * m) @ v,
    "may broadcast": lambda q, k, v, m: attended(q @ k[:1].transpose(2, 3), v),
    "not float32": lambda q, k, v, m: attended(q.double() @ k.double().transpose(2, 3), v.double()),
}


@pytest.mark.parametrize("name", FUSED)
def test_meaning_is_kept(name, dynamo):
    model = export(FUSED[name], inputs(2, 5, 7), fused=False, dynamo=dynamo, dynamic=DYNAMIC)
    result, outcomes = fused(model)
    assert [outcome.reason for outcome in outcomes] == [None]
    assert not {"MatMul", "Softmax"} & {node.op_type for node in result.graph.node}
    for sizes in ((1, 1, 4), (3, 20, 9)):
        assert_equal_results(model, result, inputs(*sizes), 2e-3 if name == "added" else 1e-5)


@pytest.mark.parametrize("reason", LEFT)
def test_left_alone_with_the_reason(reason):
    model = export(LEFT[reason], inputs(2, 5, 7), fused=False, dynamic=DYNAMIC)
    result, (outcome,) = fused(model)
    assert reason in outcome.reason
    assert [n.op_type for n in result.graph.node] == [
        n.op_type for n in onnx.load_from_string(model).graph.node
    ]


@pytest.mark.parametrize("implementation", ["sdpa", "eager"])
@pytest.mark.parametrize("name", ["BertModel", "GPT2", "LlamaForCausalLM"])
def test_every_layer_of_a_stock_export(name, implementation, dynamo):
    model = tiny_gpt2() if name == "GPT2" else tiny(name)
    model.set_attn_implementation(implementation)
    result = check_stock_export(model, 1e-4, dynamo=dynamo)
    if name == "BertModel":
        assert "Transpose" not in {node.op_type for node in result.graph.node}


@pytest.mark.download
@pytest.mark.parametrize(
    "name", ["sentence-transformers/all-MiniLM-L6-v2", "distilbert/distilgpt2"]
)
def test_real_checkpoints(name):
    check_stock_export(transformers.AutoModel.from_pretrained(name), 1e-3, dynamo=False)
