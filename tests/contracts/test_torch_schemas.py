"""Saved `torch.export` programs call our operators by position, so a schema may only grow.

After adding an argument, put the new schemas into torch_schemas.txt.
"""

from pathlib import Path

import pytest
import torch

import te_softmax  # noqa: F401 (registers the operators)
from onnx_ops.ops.schema import Input, Operator, Option
from te_softmax._runtime.registry import added_since

PINNED = Path(__file__).with_name("torch_schemas.txt").read_text().splitlines()


@pytest.mark.parametrize("pinned", PINNED, ids=lambda line: line.partition("(")[0])
def test_a_schema_only_gains_arguments_with_defaults(pinned):
    name = pinned.partition("(")[0].partition("::")[2]
    now = getattr(torch.ops.te_softmax_ops, name).default._schema
    old = torch._C.parse_schema(pinned)
    assert str(now).startswith(pinned.rpartition(") ->")[0])
    assert str(now).endswith(pinned.rpartition(") ->")[2])
    assert all(a.has_default_value() for a in now.arguments[len(old.arguments) :])


def test_new_arguments_follow_in_table_order():
    arguments = [Input("x", ""), Option("window_left", -1), Option("gain", 1.0)]
    arguments += [Input("sinks", "heads", prefix="Sunk"), Option("invariant", False)]
    operator = Operator("Example", arguments, None, None)
    assert added_since("Tensor x, int left", operator) == (
        ", float gain=1.0, Tensor? sinks=None, bool invariant=False"
    )
