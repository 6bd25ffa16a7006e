"""Runs `fuse` on a model, and compares the result with the original."""

import numpy as np
import onnx
import torch

import onnx_ops
from support.paths import export, open_session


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
