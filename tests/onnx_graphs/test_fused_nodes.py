"""The library has a kernel for every node of ours, and checks nodes that it did not write."""

import pytest
import torch

from onnx_ops.ops import table
from support.graphs import handmade
from support.paths import open_session, run_bound

Z = torch.zeros
X, CACHE, LENGTH = Z(1, 2, 3, 8), Z(1, 2, 5, 8), Z(1, dtype=torch.int64)
TOKENS, OFFSETS = [Z(2, 3, 8)] * 3, torch.tensor([0, 1, 2])

BAD_NODES = [
    ("Softmax", [X], {"window_left": 2.0}, "'window_left' is not an integer"),
    ("Softmax", [X], {"scale": 2}, "not a float"),
    ("Softmax", [X], {"window_left": -5}, "window_left is -5"),
    ("Softmax", [X], {"top_left": 2}, "top_left is 2"),
    ("Softmax", [Z([1] * 9)], {}, "9 axes"),
    ("Softmax", [Z(())], {}, r"scores has shape \[\]"),
    ("MaskedSoftmax", [X, Z(8)], {}, "mask is float32"),
    ("MaskedSoftmax", [X, Z(9) > 0], {}, "does not broadcast"),
    ("BiasedSoftmax", [X, LENGTH], {}, "bias is int64"),
    ("PackedSoftmax", [Z(4), Z(1)], {}, "seqlens is float32"),
    ("PackedSoftmax", [Z(4), LENGTH + 2], {"heads": -1}, "heads is -1"),
    ("Attention", [X, X, Z(3)], {}, r"v has shape \[3\]"),
    ("Attention", [X, CACHE, X], {}, "v has shape"),
    ("Attention", [X, X, X], {"softcap": -1.0}, "softcap is -1"),
    ("Attention", [X, X, X], {"perm": (3, 2, 1, 0)}, "perm must be"),
    ("Attention", [X, X, X], {"perm": (0, 1, 2, 3, 4)}, "four integers"),
    ("PackedAttention", [X, X, X, OFFSETS, OFFSETS], {}, r"expected \[tokens, heads"),
    ("PackedAttention", [*TOKENS, OFFSETS, LENGTH], {}, "as many offsets"),
    ("PackedAttention", [*TOKENS, Z(3), OFFSETS], {}, "cu_seqlens_q is float32"),
    ("CachedAttention", [X, X, X, CACHE, X, LENGTH], {}, "v_cache has shape"),
    ("CachedAttention", [X, X, X, CACHE, CACHE, Z(0, dtype=torch.int64)], {}, "lengths has shape"),
    ("StackedCachedAttention", [X, CACHE, CACHE, LENGTH], {}, r"qkv has shape.*\[batch, tokens"),
    ("StackedCachedAttention", [Z(1, 3, 50), CACHE, CACHE, LENGTH], {}, "50 wide.*whole query"),
    ("StackedCachedAttention", [Z(1, 3, 24), CACHE, CACHE, LENGTH], {}, "24 wide"),
    ("StackedCachedAttention", [Z(1, 3, 56), CACHE, CACHE, LENGTH], {}, "multiple of k's 2"),
    ("StackedCachedAttention", [Z(1, 3, 48), Z(8), CACHE, LENGTH], {}, "k_cache has shape"),
]


@pytest.mark.parametrize(("op_type", "inputs", "changes", "message"), BAD_NODES)
def test_ort_kernel_checks_the_model(op_type, inputs, changes, message, device):
    with pytest.raises(Exception, match=message):
        session = open_session(handmade(op_type, inputs, **changes), device, library=True)
        session.run(None, {f"x{i}": t.numpy() for i, t in enumerate(inputs)})


@pytest.mark.parametrize("op_type", table.VARIANTS)
def test_library_has_every_variant(op_type, device, dtype):
    operator, given = table.VARIANTS[op_type]
    shaped = {
        "k_cache": CACHE,
        "v_cache": CACHE,
        "lengths": LENGTH,
        "seqlens": LENGTH + 1,
        "mask": Z(1) == 0,
        "bias": Z(1),
        "scores": Z(1),
        "qkv": Z(1, 3, 48) + 1,
    }
    if operator is table.PACKED_ATTENTION:
        shaped = dict.fromkeys("qkv", TOKENS[0] + 1) | dict.fromkeys(operator.inputs[3:], OFFSETS)
    inputs = [shaped.get(name, X + 1) for name in operator.input_names(given)]
    inputs = [t.to(device, dtype if t.is_floating_point() else None, copy=True) for t in inputs]
    outputs = [torch.zeros_like(inputs[0]), *inputs[3:5]][: len(operator.outputs)]
    if operator is table.STACKED_CACHED_ATTENTION:
        outputs = [inputs[0].new_zeros(1, 3, 16), *inputs[1:3]]
    run_bound(open_session(handmade(op_type, inputs), device, library=True), inputs, outputs)
    assert (outputs[0] == 1).all()
