"""Bad arguments get an error that says what was given and what was expected."""

import math

import onnx
import onnxruntime as ort
import pytest
import torch
from onnx import helper

import onnx_ops
from onnx_ops.ops import table
from onnx_ops.runtime import sessions
from support.paths import open_session, run_bound
from te_softmax import attention, cached_attention, packed_attention, packed_softmax, softmax
from te_softmax._runtime.abi import ONNX_TYPES

Z = torch.zeros
X, CACHE, LENGTH = Z(1, 2, 3, 8), Z(1, 2, 5, 8), Z(1, dtype=torch.int64)
TOKENS, OFFSETS = [Z(2, 3, 8)] * 3, torch.tensor([0, 1, 2])

BAD_CALLS = [
    (lambda: softmax(X, Z(8)), TypeError, "mask is float32.*as bias"),
    (lambda: softmax(X, bias=Z(8) > 0), TypeError, "bias is bool"),
    (
        lambda: softmax(X, Z(2, 8) > 0),
        ValueError,
        r"\[2, 8\], which does not broadcast.*\[1, 2, 3, 8\]",
    ),
    (lambda: softmax(X, bias=Z(1, 1, 2, 3, 8)), ValueError, "does not broadcast"),
    (lambda: softmax(X.double()), TypeError, "float64; cast it"),
    (lambda: softmax(Z(())), ValueError, r"shape \[\]"),
    (lambda: softmax(Z([1] * 9)), ValueError, "9 axes; at most 8"),
    (lambda: softmax([1.0]), TypeError, "scores is a list"),
    (lambda: softmax(X, align="left"), ValueError, "'left'; expected 'bottom_right'"),
    (lambda: softmax(X, window=(-1, 0)), ValueError, "None for unbounded"),
    (lambda: softmax(X, window=4), ValueError, r"expected \(left, right\)"),
    (lambda: softmax(X, scale=math.nan), ValueError, "scale is nan"),
    (lambda: softmax(X, scale=Z(1, requires_grad=True)), TypeError, "one fixed number"),
    (lambda: softmax(X, dropout_p=1.5), ValueError, "dropout_p is 1.5"),
    (lambda: softmax(X.to("meta"), Z(8, device="meta")), TypeError, "mask is float32"),
    (lambda: attention(X[0], X, X), ValueError, r"q has shape \[2, 3, 8\]"),
    (lambda: attention(X, X.half(), X), TypeError, "k is float16; expected float32"),
    (lambda: attention(X, X[..., :4], X), ValueError, r"expected \[1, 2, 3, 8\]"),
    (lambda: attention(X, X, CACHE), ValueError, "v has shape"),
    (lambda: attention(Z(1, 3, 3, 8), X, X), ValueError, "3 heads.*multiple of k's 2"),
    (lambda: attention(*[Z(1, 1, 1, 513)] * 3), ValueError, "513; at most 512"),
    (lambda: attention(X, X, X, softcap=0), ValueError, "softcap is 0"),
    (lambda: attention(X, X, X, dropout_p=-0.1), ValueError, "dropout_p is -0.1"),
    (
        lambda: packed_attention(X, X, X, OFFSETS),
        ValueError,
        r"expected \[tokens, heads, head size\]",
    ),
    (lambda: packed_attention(*TOKENS, [0, 2]), TypeError, "cu_seqlens_q is a list"),
    (lambda: packed_attention(*TOKENS, OFFSETS.float()), TypeError, "cu_seqlens_q is float32"),
    (lambda: packed_attention(*TOKENS, OFFSETS[:0]), ValueError, "cu_seqlens_q is empty"),
    (lambda: packed_attention(*TOKENS, OFFSETS[None]), ValueError, r"expected \[batch \+ 1\]"),
    (lambda: packed_attention(*TOKENS, OFFSETS, OFFSETS[:2]), ValueError, "as many offsets"),
    (lambda: packed_attention(*TOKENS, OFFSETS[1:]), ValueError, r"\[0\] is 1.*not lengths"),
    (lambda: packed_attention(*TOKENS, OFFSETS[[0, 2, 1]]), ValueError, r"q\[2\] is 1.*never fall"),
    (lambda: packed_attention(*TOKENS, OFFSETS, 2 * OFFSETS), ValueError, r"k\[2\] is 4.*2 tokens"),
    (lambda: cached_attention(X, X, X, CACHE, CACHE, LENGTH), ValueError, "same memory"),
    (
        lambda: cached_attention(X, CACHE, CACHE, CACHE, CACHE + 0, LENGTH),
        ValueError,
        "only the new",
    ),
    (lambda: cached_attention(X, X, X, CACHE, X, LENGTH), ValueError, "v_cache has shape"),
    (lambda: cached_attention(X, X, X, CACHE, CACHE + 0, Z(1)), TypeError, "lengths is float32"),
    (
        lambda: cached_attention(X, X, X, CACHE, CACHE + 0, LENGTH.repeat(2)),
        ValueError,
        "one length per",
    ),
    (
        lambda: cached_attention(X, X, X, Z(8).expand(1, 2, 5, 8), CACHE, LENGTH),
        ValueError,
        "share memory",
    ),
    (lambda: attention(X, X, X, softcap=1e-50), ValueError, "softcap is 1e-50"),
    (lambda: softmax(X, window=("a", 1)), TypeError, "a side of window is 'a'"),
    (lambda: packed_softmax(Z(4), 2, 1), TypeError, "seqlens is 2"),
    (lambda: packed_softmax(Z(4), [2], 1.0), TypeError, "heads is 1.0"),
    (lambda: packed_softmax(Z(4), [2], 1, [0.0, 1.0]), TypeError, "key_bias is a list"),
    (lambda: packed_softmax(Z(2, 2), [2], 1), ValueError, "a flat tensor"),
    (lambda: packed_softmax(Z(4), [0, 2, 4], 1), ValueError, "lengths, not offsets"),
    (lambda: packed_softmax(Z(4), [-2], 1), ValueError, r"seqlens\[0\] is -2"),
    (lambda: packed_softmax(Z(4), [2], 0), ValueError, "heads is 0"),
    (lambda: packed_softmax(Z(4), [2], 1, Z(3)), ValueError, "key_bias has 3 elements"),
]


@pytest.mark.parametrize(("call", "error", "message"), BAD_CALLS)
def test_bad_call(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.gpu
def test_mixed_devices():
    with pytest.raises(ValueError, match="mask is on cpu; move it to cuda:0"):
        softmax(X.cuda(), Z(8) > 0)


def handmade(op_type, inputs, **changes):
    """A model of one fused node that declares no shapes, as a foreign file might."""
    operator = table.VARIANTS[op_type][0]
    attributes = {k: v for k, v in {**operator.neutral, **changes}.items() if v is not None}
    ins = [
        helper.make_tensor_value_info(f"x{i}", ONNX_TYPES[t.dtype], None)
        for i, t in enumerate(inputs)
    ]
    outs = [
        helper.make_tensor_value_info(name, ONNX_TYPES[inputs[0].dtype], None)
        for name in operator.outputs
    ]
    node = helper.make_node(
        op_type, [i.name for i in ins], operator.outputs, domain="te_softmax", **attributes
    )
    opsets = [helper.make_opsetid("", 18), helper.make_opsetid("te_softmax", 1)]
    return helper.make_model(
        helper.make_graph([node], "g", ins, outs), ir_version=10, opset_imports=opsets
    ).SerializeToString()


BAD_NODES = [
    ("Softmax", [X], {"scale": None}, "'scale' is missing"),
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
    operator, masked, biased = table.VARIANTS[op_type]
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
    inputs = [shaped.get(name, X + 1) for name in operator.input_names(masked, biased)]
    inputs = [t.to(device, dtype if t.is_floating_point() else None, copy=True) for t in inputs]
    outputs = [torch.zeros_like(inputs[0]), *inputs[3:5]][: len(operator.outputs)]
    if operator is table.STACKED_CACHED_ATTENTION:
        outputs = [inputs[0].new_zeros(1, 3, 16), *inputs[1:3]]
    run_bound(open_session(handmade(op_type, inputs), device, library=True), inputs, outputs)
    assert (outputs[0] == 1).all()


def test_session_errors(tmp_path):
    model = handmade("Softmax", [X])
    with pytest.raises(FileNotFoundError, match="is not a file"):
        onnx_ops.session(tmp_path / "none.onnx")
    with pytest.raises(ValueError, match="'gpu'; expected 'cpu', 'cuda'"):
        onnx_ops.session(model, device="gpu")
    for fused in (True, False):
        with pytest.raises(
            RuntimeError, match=r"cannot run on cuda:99: .*(driver|ordinal|without CUDA|provider)"
        ):
            onnx_ops.session(model, device="cuda:99", fused=fused)


def test_missing_cuda_provider_is_named(monkeypatch):
    monkeypatch.setattr(onnx_ops.native, "cuda_device", lambda index: "a GPU")
    monkeypatch.setattr(ort, "get_available_providers", lambda: [sessions.CPU_PROVIDER])
    with pytest.raises(RuntimeError, match=r"no CUDA provider.*pip install onnxruntime-gpu"):
        onnx_ops.session(handmade("Softmax", [X]), device="cuda")


def test_options_can_be_used_again():
    options, model = ort.SessionOptions(), handmade("Softmax", [X])
    for _ in range(2):
        assert (
            onnx_ops.session(model, options=options).run(None, {"x0": X.numpy()})[0] == 1 / 8
        ).all()
    with pytest.raises(ValueError, match="already hold the library"):
        onnx_ops.session(model, options=options, fused=False)


def test_inline_names_an_unknown_operator():
    model = onnx.load_from_string(handmade("Softmax", [X]))
    model.graph.node[0].op_type = "Future"
    with pytest.raises(ValueError, match=r"te_softmax\.Future.*upgrade"):
        onnx_ops.inline(model)
