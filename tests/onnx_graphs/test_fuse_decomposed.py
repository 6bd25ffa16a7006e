"""`fuse` on attention that torch's exporters wrote as separate operators."""

import math

import numpy as np
import onnx
import pytest
import torch
import transformers
from torch.nn.functional import scaled_dot_product_attention as sdpa

import onnx_ops
from onnx_ops.cli.program import main
from support.models import tiny, tiny_gpt2
from support.paths import export, open_session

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


def fused(model):
    outcomes = []
    result = onnx_ops.fuse(onnx.load_from_string(model), report=outcomes.append)
    onnx.checker.check_model(result)
    return result, outcomes


def assert_equal_results(original, result, feeds, atol):
    wanted = open_session(original, "cpu", library=False, optimise=False)
    feeds = {
        argument.name: feeds[int(argument.name[1:])].numpy() for argument in wanted.get_inputs()
    }
    for library in (True, False):
        actual = open_session(result.SerializeToString(), "cpu", library=library).run(None, feeds)
        np.testing.assert_allclose(
            actual[0], wanted.run(None, feeds)[0], atol=atol, rtol=0, equal_nan=False
        )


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


class Stock(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, tokens, mask):
        return self.model(tokens, attention_mask=mask, use_cache=False)[0]


def check_stock_export(model, atol, **keywords):
    mask = torch.tensor([[1] * 7, [0, 0, 0, 1, 1, 1, 1], [1, 1, 0, 0, 0, 0, 0]])
    example = [torch.randint(200, (2, 5)), mask[:2, :5]]
    original = export(
        Stock(model), example, fused=False, dynamic=[{0: "batch", 1: "tokens"}] * 2, **keywords
    )
    result, outcomes = fused(original)
    assert [outcome.reason for outcome in outcomes] == [None] * model.config.num_hidden_layers
    assert_equal_results(original, result, [torch.randint(200, mask.shape), mask], atol)
    return result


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


def test_command(tmp_path, capsys):
    source, target = tmp_path / "in.onnx", tmp_path / "other folder" / "out.onnx"
    model = export(
        Stock(tiny("BertModel")),
        [torch.ones(1, 3, dtype=torch.int64)] * 2,
        fused=False,
        opset_version=14,
    )
    onnx.save(onnx.load_from_string(model), source, save_as_external_data=True)
    assert main(["fuse", str(source), str(target)]) == 1
    assert "a folder that exists" in capsys.readouterr().err
    target.parent.mkdir()
    assert main(["fuse", str(source), str(target)]) == 0
    assert capsys.readouterr().out.endswith(f": fused\nFused 2 of 2, and wrote {target}\n")
    assert_equal_results(model, onnx.load(target), [torch.tensor([[5, 9, 0]])] * 2, 1e-4)

    source.write_bytes(model[:5000])
    assert main(["fuse", str(source), str(target)]) == 1
    assert "cut short" in capsys.readouterr().err and onnx.load(target).functions
