"""The library has a kernel for every node of ours, and checks nodes that it did not write."""

import onnx
import pytest
import torch

import te_softmax
from onnx_ops.ops import table
from support.cases import typed
from support.graphs import handmade, node_inputs
from support.paths import as_tuple, open_session, run_bound
from support.reference import assert_same_results
from te_softmax._ops.softmax import DEFAULTS
from te_softmax.functional import fused_softmax

Z = torch.zeros
X, CACHE, LENGTH = Z(1, 2, 3, 8), Z(1, 2, 5, 8), Z(1, dtype=torch.int64)
TOKENS, OFFSETS = [Z(2, 3, 8)] * 3, torch.tensor([0, 1, 2])
PAGES, TABLE = [Z(2, 3, 16, 8)] * 2, [Z(1, 1, dtype=torch.int32), LENGTH, torch.tensor([0, 2])]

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
    ("Attention", [X, X, X], {"invariant": 2}, "invariant is 2"),
    ("SunkAttentionWithLse", [X, X, X, Z(3)], {}, r"sinks has shape \[3\]"),
    ("SlopedPackedAttention", [*TOKENS, OFFSETS, OFFSETS, Z(3, 1)], {}, "alibi_slopes has shape"),
    ("PagedAttention", [X, X, X, *PAGES, *TABLE], {}, r"expected \[tokens, heads"),
    ("PagedAttention", [*TOKENS, *[Z(2, 3, 24, 8)] * 2, *TABLE], {}, "power of two"),
    ("PagedAttentionWithLse", [*TOKENS, *PAGES, Z(1, 1), *TABLE[1:]], {}, "page_table is float32"),
]


@pytest.mark.parametrize(("op_type", "inputs", "changes", "message"), BAD_NODES)
def test_ort_kernel_checks_the_model(op_type, inputs, changes, message, device):
    with pytest.raises(Exception, match=message):
        session = open_session(handmade(op_type, inputs, **changes), device, library=True)
        session.run(None, {f"x{i}": t.numpy() for i, t in enumerate(inputs)})


def in_torch(op_type, tensors):
    """What a node with default attributes gives."""
    operator, tensors = table.VARIANTS[op_type][0], {n: t.clone() for n, t in tensors.items()}
    if operator is table.SOFTMAX:
        return [fused_softmax(DEFAULTS | tensors)]  # `softmax` has no keyword for sinks
    if operator is table.PACKED_SOFTMAX:
        scores, seqlens, *bias = tensors.values()
        return [te_softmax.packed_softmax(scores, seqlens, 1, *bias)]
    if operator is table.STACKED_CACHED_ATTENTION:
        qkv = tensors.pop("qkv").view(1, 3, 3, 2, 8).permute(2, 0, 3, 1, 4)
        out = te_softmax.cached_attention(*qkv, **tensors, scale=1.0)
        return [out.transpose(1, 2).flatten(2), tensors["k_cache"], tensors["v_cache"]]
    name = operator.base_name.removesuffix("WithLse").lower().replace("dattention", "d_attention")
    function, return_lse = (
        getattr(te_softmax, name.removeprefix("quantised")),
        "lse" in operator.outputs,
    )
    out, *lse = as_tuple(function(**tensors, scale=1.0, return_lse=return_lse))
    return [out, *(tensors[cache] for cache in operator.caches), *lse]


def test_every_variant_gives_torchs_bits(device, dtype):
    """The nodes stand side by side in one model, since a session takes time to open."""
    graph, inputs, wanted = onnx.GraphProto(name="g"), [], []
    for op_type in table.VARIANTS:
        tensors = {name: t.to(device) for name, t in node_inputs(op_type).items()}
        for name in tensors.keys() - {"sinks", "alibi_slopes", "k_scales", "v_scales"}:
            tensors[name] = typed([tensors[name]], dtype)[0]
        model = onnx.load_from_string(handmade(op_type, [*tensors.values()]))
        part = onnx.compose.add_prefix_graph(model.graph, f"{op_type}.")
        for index, declared in enumerate(part.input):
            declared.name = part.node[0].input[index] = f"x{len(inputs) + index}"
        graph.MergeFrom(part)
        inputs += tensors.values()
        wanted += in_torch(op_type, tensors)
    model.graph.CopyFrom(graph)
    outputs = [t.new_zeros(t.shape) for t in wanted]
    run_bound(open_session(model.SerializeToString(), device, library=True), inputs, outputs)
    assert_same_results(outputs, wanted)
