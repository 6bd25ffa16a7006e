"""What `paged_attention` reads, writes and launches, also when its table is wrong."""

import math

import pytest
import torch

import onnx_ops
import te_softmax
from support import reference
from support.accuracy import check, expected
from support.paths import Path, runs_hopper_kernels
from support.problems import PagedAttention
from support.variants import MIXED, VARIANTS, ragged
from te_softmax import paged_attention

CALLS = {
    "decode": PagedAttention(4, 2, 64, sequences=[(70, 1), (3000, 1), (200, 1)]),
    "mixed": PagedAttention(4, 2, 128, sequences=[(70, 1), (300, 150), (200, 40)]),
    "mixed-64": PagedAttention(4, 2, 64, sequences=[(70, 30), (300, 1), (200, 1)], page_size=64),
    "large-pages": PagedAttention(
        2, 2, 128, sequences=[(70, 1), (600, 300), (9, 9)], page_size=256
    ),
    "general": PagedAttention(2, 1, 20, sequences=[(70, 1), (300, 40), (200, 3)]),
    "invariant": PagedAttention(4, 2, 64, sequences=[(70, 1), (300, 40), (9, 1)], invariant=True),
}


def spoil(fault, table, lengths, pages, page_size, new):
    """Spoils sequence 1. Returns the first of its new tokens that would see the fault."""
    length = int(lengths[1])
    where, _, value = fault.partition(":")
    if where == "length":
        lengths[1] = table.shape[1] * page_size - new + 1 if value == "over" else int(value)
        return 0
    entry = {
        "first": 0,
        "middle": length // page_size // 2,
        "last": (length + new - 1) // page_size,
    }
    table[1, entry[where]] = pages if value == "over" else int(value)
    return max(entry[where] * page_size - length, 0)


FAULTS = [
    *("length:over", "length:-1", f"length:{2**32}", "first:-1", "middle:over"),
    *(f"middle:{2**32 + 1}", "last:over", f"last:{-(2**63)}"),
]


def with_wide_integers(inputs):
    return [t if t.is_floating_point() else t.long() for t in inputs]


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_is_refused_on_the_cpu_before_anything_is_written(fault):
    inputs = with_wide_integers(CALLS["mixed"].inputs(torch.float32))
    spoil(fault, *inputs[5:7], len(inputs[3]), 16, 150)
    before = [t.clone() for t in inputs]
    named = r"lengths\[1\] is" if fault.startswith("length") else r"page_table\[1, \d+\] is"
    with pytest.raises(ValueError, match=named):
        paged_attention(*inputs)
    reference.assert_same_results(inputs, before)


@pytest.mark.gpu
@pytest.mark.parametrize("name", CALLS)
def test_a_fault_on_cuda_stays_within_its_sequence(name, dtype):
    problem = CALLS[name]
    good = with_wide_integers(problem.inputs(dtype))
    plain, truth = ([t.cpu() for t in ts] for ts in expected(problem, good, "cuda"))
    (_, first), (length, new), _ = problem.sequences
    own = good[5][1, length // problem.page_size : (length + new - 1) // problem.page_size + 1]
    for fault in FAULTS:
        inputs = [t.clone() for t in good]
        sees = spoil(fault, *inputs[5:7], len(good[3]), problem.page_size, new)
        inputs = [t.cuda() for t in inputs]
        # One more page on either side of each pool.
        memory = [
            torch.cat([t[:1].clone().fill_(5), t, t[:1].clone().fill_(5)]) for t in inputs[3:5]
        ]
        inputs[3:5] = [t[1:-1] for t in memory]
        out, lse, *pools = (t.cpu() for t in problem.function(te_softmax, return_lse=True)(*inputs))
        assert all(t[first + sees : first + new].isnan().all() for t in (out, lse)), fault
        out[first : first + new] = out[first : first + new].where(
            ~out[first : first + new].isnan(), plain[0][first : first + new]
        )
        reference.assert_accurate(out, plain[0], truth[0])
        assert all((t[[0, -1]] == 5).all() for t in memory), fault
        for pool, right, before in zip(pools, plain[1:], good[3:5], strict=True):
            # Its own new tokens may or may not have been written.
            is_unwritten = pool[own].isnan() & before[own].isnan()
            assert is_unwritten.equal(before[own].isnan()) or not fault.startswith("length")
            pool[own] = right[own].where(is_unwritten, pool[own])
            torch.testing.assert_close(pool, right, rtol=0, atol=0, equal_nan=True, msg=fault)


def test_a_sequence_reuses_the_pages_behind_its_window(dtype, device):
    q, k, v = torch.randn(3, 150, 2, 32, device=device).to(dtype)
    pages = torch.full((2, 4, 2, 16, 32), math.nan, device=device, dtype=dtype)
    table, steps = torch.arange(10, device=device)[None] % 4, []
    for first in range(0, 150, 10):
        new = [t[first : first + 10] for t in (q, k, v)]
        state = (torch.tensor(values, device=device) for values in ([first], [0, 10]))
        steps.append(paged_attention(*new, *pages, table, *state, window=(30, None)))
    offsets = torch.tensor([0, 150])
    plain, truth = (
        reference.packed_attention(*qkv, offsets, offsets, causal=True, window=(30, None))
        for qkv in ((q, k, v), reference.in_float64((q, k, v)))
    )
    reference.assert_accurate(torch.cat(steps), plain, truth)


@pytest.mark.parametrize("tokens", [0, 3])
def test_no_sequences_and_no_pages(tokens, device):
    q, pages = torch.ones(tokens, 2, 8, device=device), torch.ones(2, 0, 2, 16, 8, device=device)
    table, lengths, offsets = (torch.zeros(n, device=device).int() for n in ((0, 0), 0, 1))
    out, lse = paged_attention(q, q, q, *pages, table, lengths, offsets, return_lse=True)
    assert out.equal(0 * q) and lse.equal(q[..., 0] * -math.inf)


def launched_by(name, dtype, device):
    problem, before = VARIANTS[f"paged-{name}"], onnx_ops.kernel_launches()
    Path("torch", device)(problem.function(te_softmax), *problem.inputs(dtype))
    after = onnx_ops.kernel_launches()
    return {
        name.removeprefix(f"{device}_attention_") for name in after if after[name] > before[name]
    }


def test_each_sequence_has_its_own_kernel_on_the_cpu():
    assert launched_by("decode-16", torch.float32, "cpu") == {"decode"}
    assert launched_by("one-prompt", torch.float32, "cpu") == {"prefill"}
    assert launched_by("mixed-16", torch.float32, "cpu") == {"prefill", "decode"}


@pytest.mark.gpu
def test_which_kernels_run_on_cuda(dtype):
    if torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("only the general kernel runs here")
    prefill = "prefill_sm90" if runs_hopper_kernels() and dtype != torch.float32 else "prefill"
    for name in ("decode-16", "few-tokens", "one-busy"):
        assert launched_by(name, dtype, "cuda") == {"decode"}
    assert launched_by("one-prompt", dtype, "cuda") == {prefill}
    assert launched_by("mixed-64", dtype, "cuda") == {prefill, "decode"}


@pytest.mark.gpu
@pytest.mark.parametrize("invariant", [False, True])
@pytest.mark.parametrize("tokens", [8, 300])
def test_a_graph_follows_the_table_lengths_and_offsets(tokens, invariant, dtype):
    batches = [ragged(8, 3000), ragged(8, 50, (1, 0)), [(900, tokens), *[(0, 0)] * 7]]
    batches += [MIXED] * (tokens == 300)
    shapes = [(tokens, 4, 64), *[(tokens, 2, 64)] * 2, *[(1000, 2, 16, 64)] * 2]
    held = [torch.zeros(shape, device="cuda", dtype=dtype) for shape in shapes]
    held += [torch.zeros(shape, device="cuda", dtype=torch.int32) for shape in ((8, 200), 8, 9)]
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = paged_attention(*held, invariant=invariant)
    for sequences in batches:
        tail = tokens - sum(new for _, new in sequences)
        problem = PagedAttention(4, 2, 64, sequences=sequences, tail=tail)
        inputs = problem.inputs(dtype)
        parts = [t[tuple(map(slice, new.shape))] for t, new in zip(held, inputs, strict=True)]
        for part, new in zip(parts, inputs, strict=True):
            part.copy_(new)
        graph.replay()
        check([t.cpu() for t in (out, *parts[3:5])], *expected(problem, inputs, "cuda"))
