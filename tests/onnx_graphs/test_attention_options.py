"""Sinks, slopes, the lse, `invariant` and pages in exported graphs."""

import itertools
from functools import partial

import onnx
import pytest
import torch

import onnx_ops
from support.cases import NAN, T, causal, close, packed, paged_step, pages, probe, typed
from support.paths import ORT_PATHS, Path, export, open_session, run_bound
from support.reference import assert_same_results
from te_softmax import attention, cached_attention, packed_attention, paged_attention


def everything(q, k, v, mask, sinks, slopes, k_cache, v_cache, lengths, *paging):
    """Each operator with all its options. q, k and v are `[batch, tokens, heads, size]`."""
    k_pages, v_pages, _, offsets = paging
    options = {"sinks": sinks, "alibi_slopes": slopes, "softcap": 2.0, "return_lse": True}
    padded, tokens = [t.transpose(1, 2) for t in (q, k, v)], [t.flatten(0, 1) for t in (q, k, v)]
    dense, dense_lse = attention(*padded, mask, window=(3, 1), **options)
    cached, cached_lse = cached_attention(*padded, k_cache, v_cache, lengths, **options)
    return (
        *(dense.transpose(1, 2), dense_lse, cached.transpose(1, 2), cached_lse, k_cache, v_cache),
        *packed_attention(*tokens, offsets, window=(2, 4), **options),
        *paged_attention(*tokens, *paging[:3], lengths, offsets, window=(20, 0), **options),
        *(k_pages, v_pages),
    )


def inputs_of_everything(lengths, counts, tokens, dtype):
    batch = len(lengths)
    inputs = [torch.randn(batch, tokens, heads, 8) for heads in (4, 2, 2)]
    inputs += [torch.rand(batch, 1, 1, tokens) < 0.7, torch.randn(4), torch.rand(4)]
    inputs += [torch.randn(batch, 2, 48 + tokens, 8) for _ in "kv"] + [T(lengths)]
    inputs += [torch.randn(4 * batch + 1, 2, 16, 8) for _ in "kv"]
    inputs += [torch.randperm(4 * batch).view(batch, 4).int(), T([0, *counts]).cumsum(0)]
    return typed(inputs, dtype)


def axes_of_everything():
    rows, batch, pool = {0: "batch", 1: "tokens"}, {0: "batch"}, {0: "pages"}
    cache = {0: "batch", 2: "capacity"}
    unpaged = [rows, rows, rows, {0: "batch", 3: "tokens"}, {}, {}, cache, cache, batch]
    return [*unpaged, pool, pool, batch, {0: "offsets"}]


@pytest.mark.parametrize("kind", ["kernel", "standard", "fallback"])
def test_every_option_at_other_sizes(kind, dynamo, device):
    dtype = torch.float32 if dynamo else torch.float16
    example = inputs_of_everything([3, 40], [6, 1], 5, dtype)
    how = {"dynamo": dynamo, "dynamic": axes_of_everything(), "key": "everything"}
    run = Path(kind, device).prepare(everything, example, **how)
    for sizes in [([0], [1], 1), ([31, 0, 47, 16, 5], [1, 38, 0, 2, 1], 9)]:
        inputs = inputs_of_everything(*sizes, dtype)
        wanted = Path("torch", device)(everything, *inputs)
        if kind == "kernel":
            assert_same_results(run(*inputs), wanted)
        else:
            tolerance = 1e-5 if dtype == torch.float32 else 2e-3
            torch.testing.assert_close(run(*inputs), wanted, atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize(("kind", "opset"), [("standard", 14), ("fallback", 15)])
def test_every_option_at_the_oldest_opset(kind, opset):
    inputs = inputs_of_everything([3, 40], [6, 1], 5, torch.float32)
    run = Path(kind, "cpu").prepare(everything, inputs, opset_version=opset)
    torch.testing.assert_close(run(*inputs), Path("torch", "cpu")(everything, *inputs))


@pytest.mark.parametrize("kind", ["kernel", "fallback"])
def test_one_function_serves_different_bands(kind, device):
    def layers(q, k, v, _mask, _sinks, slopes, _k, _v, lengths, *paging):
        tokens, results = [t.flatten(0, 1) for t in (q, k, v)], []
        paged = partial(paged_attention, *tokens, *paging[:3], lengths, paging[3])
        for window, align in [(None, "top_left"), ((7, 0), "bottom_right")]:
            results.append(paged(window=window, alibi_slopes=slopes))
            results.append(attention(q[:, :, :3], q, q, align=align, alibi_slopes=slopes))
        return *results, paged(return_lse=True)[1], *paging[:2]

    inputs = inputs_of_everything([3, 40], [6, 1], 4, torch.float32)
    results = (Path(way, device)(layers, *inputs) for way in (kind, "torch"))
    torch.testing.assert_close(*results, atol=1e-5, rtol=1e-5)


def test_transposes_are_absorbed_beside_the_lse(dynamo):
    example = inputs_of_everything([3, 40], [6, 1], 5, torch.float32 if dynamo else torch.float16)
    how = {"dynamo": dynamo, "dynamic": axes_of_everything(), "key": "everything"}
    model = onnx.load_from_string(export(everything, example, fused=True, **how))
    onnx.checker.check_model(model, full_check=True)
    types = {node.op_type for node in model.graph.node}
    assert "Transpose" not in types
    assert {"MaskedSunkSlopedAttentionWithLse", "SunkSlopedPagedAttentionWithLse"} <= types


@pytest.mark.parametrize("return_lse", [False, True])
def test_stacked_operands_keep_the_options(return_lse, device):
    def layer(qkv, k_cache, v_cache, lengths, sinks, slopes):
        parts = [t.reshape(1, 3, 2, 8).transpose(1, 2) for t in qkv.split(16, 2)]
        options = {"sinks": sinks, "alibi_slopes": slopes, "return_lse": return_lse}
        result = cached_attention(*parts, k_cache, v_cache, lengths, invariant=True, **options)
        out, *lse = result if return_lse else (result,)
        return out.transpose(1, 2).reshape(1, 3, 16), k_cache, v_cache, *lse

    inputs = [torch.randn(1, 3, 48), *torch.randn(2, 1, 2, 9, 8), T([4]), *torch.rand(2, 2)]
    inputs = [t.clone() for t in inputs]
    model = onnx.load_from_string(export(layer, inputs, fused=True))
    (node,) = [node for node in model.graph.node if node.domain == "te_softmax"]
    assert node.op_type.endswith(
        "CachedAttentionWithLse" if return_lse else "StackedCachedAttention"
    )
    assert_same_results(*(Path(kind, device)(layer, *inputs) for kind in ("kernel", "torch")))


@pytest.mark.parametrize("path", [*ORT_PATHS, pytest.param(Path("plain", "cpu"), id="plain")])
def test_a_bad_length_or_page_spoils_only_its_sequence(path):
    def inputs(table, length):
        stored = pages([1] * 16, [1] * 16, [3])
        tables = T([table, [2, -1]]), T([length, 1]), T([0, 2, 3])
        return [*packed(*probe(3, 1, 1, 5)), *stored, *tables]

    run = path.prepare(paged_step, inputs([0, 1], 15), key="bad pages")
    close(run(*inputs([0, 1], 15))[0], T([1, 1, 4]).view(3, 1, 1))
    tables = [[-1, 1], [3, 1], [0, -1], [0, 3], [2**32, 1], [0, -(2**62)]]
    lengths = [31, -1, 2**32, 2**63 - 1, -(2**63)]
    for bad in [*((table, 15) for table in tables), *(([0, 1], n) for n in lengths)]:
        if path.is_cpu_kernel:
            with pytest.raises(Exception, match=r"(page_table|lengths)\[0"):
                run(*inputs(*bad))
            continue
        out, _, v_pages = run(*inputs(*bad))
        close(out, T([NAN, NAN, 4]).view(3, 1, 1))
        close(v_pages, pages([1] * 16, [1] * 16, [3, 5])[1])


@pytest.mark.parametrize("kind", ["kernel", "standard", "fallback"])
def test_pages_bound_in_place(kind, device):
    inputs = [*packed(*probe(1, 0)), *pages([], [2] * 16), T([[1, 0]]), T([16]), T([0, 1])]
    model = export(paged_step, inputs, fused=kind != "standard")
    session = open_session(model, device, library=kind == "kernel")
    inputs = [t.to(device).contiguous() for t in inputs]
    out = torch.empty_like(inputs[0])
    for value, wanted in [(36, 4), (22, 5)]:
        inputs[2].fill_(value)
        run_bound(session, inputs, [out, *inputs[3:5]])
        inputs[6] += 1
        torch.testing.assert_close(out, torch.full_like(out, wanted))


def test_standard_paged_attention_does_not_pad_to_the_longest():
    """Padded to the prompt, the scores of these sequences would take 72 GB."""
    counts = T([3000, *[1] * 1999])
    page_table = torch.zeros(2000, 188, dtype=torch.int64)
    page_table[0], page_table[1:, 0] = torch.arange(188), 188 + torch.arange(1999)
    inputs = [*torch.randn(3, 4999, 1, 1), *(torch.zeros(2187, 1, 16, 1) for _ in "kv")]
    inputs += [page_table, counts * 0, torch.cat([T([0]), counts.cumsum(0)])]
    windowed = partial(paged_step, window=(100, 0))
    results = (Path(kind, "cpu")(windowed, *inputs) for kind in ("standard", "torch"))
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("is_paged", [False, True], ids=["cached", "paged"])
def test_invariant_decode_has_the_bits_of_one_causal_pass(is_paged, device, dtype):
    length, chunks = 150, [70, *[1] * 80]
    q, k, v = (torch.randn(1, heads, length, 64).to(device, dtype) for heads in (4, 2, 2))
    sinks = torch.randn(4, device=device)
    options = {"invariant": True, "return_lse": True, "window": (100, 0)}

    def decode(*inputs):
        function = paged_attention if is_paged else cached_attention
        out, lse = function(*inputs[:-1], sinks=inputs[-1], **options)
        return out, *inputs[3:5], lse

    def inputs(first, end):
        new = [t[:, :, first:end] for t in (q, k, v)]
        tables = [T([first])]
        if is_paged:
            new, tables = packed(*new), [page_table, *tables, T([0, end - first])]
        return [t.to(device).contiguous() for t in (*new, *caches, *tables, sinks)]

    page_table = torch.randperm(10)[None]
    shape = (10, 2, 16, 64) if is_paged else (1, 2, 160, 64)
    caches = [torch.full(shape, NAN, device=device, dtype=dtype) for _ in "kv"]
    dynamic = [{0 if is_paged else 2: "tokens"}] * 3 + [{}] * (6 if is_paged else 4)
    model = export(decode, inputs(0, 2), fused=True, dynamic=dynamic)
    session = open_session(model, device, library=True)
    whole = causal(q, k, v, sinks=sinks, **options)
    for first, end in itertools.pairwise([0, *itertools.accumulate(chunks)]):
        wanted = [t[:, :, first:end] for t in whole]
        wanted = packed(*wanted) if is_paged else wanted
        out, lse = (t.new_zeros(t.shape) for t in wanted)
        run_bound(session, inputs(first, end), [out, *caches, lse])
        assert_same_results((out, lse), wanted)


def test_an_export_that_drops_invariant_says_so(dynamo):
    function, inputs = partial(causal, invariant=True), probe(2, 1, 3)
    with pytest.warns(UserWarning, match="cannot keep invariant=True"):
        export(function, inputs, fused=False, dynamo=dynamo)
    fused = onnx.load_from_string(export(function, inputs, fused=True))
    with pytest.warns(UserWarning, match="cannot keep invariant=True"):
        onnx_ops.inline(fused)


@pytest.mark.parametrize("fused", [False, True])
def test_pages_that_are_not_returned_are_refused(fused):
    inputs = [*packed(*probe(1, 0)), *pages([]), T([[0]]), T([0]), T([0, 1])]
    with pytest.raises(ValueError, match="does not return a cache"):
        export(lambda *inputs: paged_step(*inputs)[:2], inputs, fused=fused)
