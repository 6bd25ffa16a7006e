"""A node that lacks an attribute means the table's default, so a new one breaks no old file."""

import numpy as np
import onnx
import pytest
import torch

import onnx_ops
from onnx_ops.ops import table
from support.graphs import handmade
from support.paths import open_session


def inputs_of(operator, given):
    torch.manual_seed(0)
    tokens = (3, 2, 8) if operator is table.PACKED_ATTENTION else (1, 2, 3, 8)
    tensors = {name: torch.randn(tokens) for name in ("q", "k", "v")}
    tensors |= {name: torch.randn(1, 2, 3, 8) for name in ("k_cache", "v_cache")}
    tensors |= dict.fromkeys(("cu_seqlens_q", "cu_seqlens_k"), torch.tensor([0, 3]))
    tensors |= {"qkv": torch.randn(1, 3, 48), "lengths": torch.tensor([0])}
    tensors |= {"scores": torch.randn(9 if operator is table.PACKED_SOFTMAX else (3, 3))}
    tensors |= {"seqlens": torch.tensor([3]), "mask": torch.arange(3) < 2, "bias": torch.randn(3)}
    return [tensors[name] for name in operator.input_names(given)]


@pytest.mark.parametrize("library", [False, True], ids=["stock", "library"])
@pytest.mark.parametrize("op_type", table.VARIANTS)
def test_a_node_without_attributes_has_the_defaults(op_type, library, device):
    operator, given = table.VARIANTS[op_type]
    inputs = inputs_of(operator, given)
    lacking = dict.fromkeys(operator.neutral)

    def run(device, library, **changes):
        model = handmade(op_type, inputs, **changes)
        if not library:
            model = onnx_ops.inline(onnx.load_from_string(model)).SerializeToString()
        session = open_session(model, device, library=library)
        return session.run(None, {f"x{i}": t.numpy() for i, t in enumerate(inputs)})

    for actual, wanted in zip(run(device, library, **lacking), run(device, library), strict=True):
        np.testing.assert_array_equal(actual, wanted)
    for actual, wanted in zip(run("cpu", library, **lacking), run("cpu", False), strict=True):
        np.testing.assert_allclose(actual, wanted, atol=1e-5)
