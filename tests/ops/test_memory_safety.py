"""Every kernel on tensors that end where their memory does, for `scripts/sanitize` to watch.

Only our kernels run on the device, and every result is read back, so one left unwritten shows.
"""

import random

import pytest
import torch

import te_softmax
from support.paths import as_tuple
from support.problems import PROBLEMS as COMMON
from support.problems import (
    Attention,
    CachedAttention,
    PackedAttention,
    PackedSoftmax,
    PagedAttention,
)
from support.variants import VARIANTS, on_each_device

PROBLEMS = COMMON | {
    "attention-rings-wrap": Attention(140, 2, 1, 20, 70, 72),
    "attention-few-queries-odd-size": Attention(2, 4, 2, 3, 150, 130),
    "attention-few-packed": PackedAttention(2, 2, 64, sequences=((3, 90), 0, (5, 70)), tail=2),
    "attention-cut-items": CachedAttention(
        60, 6, 3, 2, 1300, 64, lengths=(1290, *range(0, 590, 10))
    ),
}
# At least one for each kernel and way to fetch that the problems above do not reach.
SOME_VARIANTS = [
    *("prefill-64-causal-slopes", "prefill-128-softcap", "prefill-128-padded-extras"),
    *("few-rows-dense-extras", "general-dense-extras", "split-slopes", "split-general"),
    *("prefill-64-invariant", "decode-invariant", "general-invariant", "mask-invariant"),
    *("mask-documents-odd", "mask-corners-odd", "mask-random", "mask-window-256", "mask-chunk"),
    *("mask-int64", "mask-long-keys", "bias-full-128", "bias-float32", "bias-unaligned"),
    *("size-256-256-packed", "size-192-128-padded", "size-160-96", "size-64-128-packed"),
    *("paged-mixed-16", "paged-mixed-256", "paged-decode-32", "paged-window-64", "paged-int64"),
    *("paged-size-20-20", "paged-size-256-256", "paged-one-busy", "paged-long-mixed"),
    *("paged-invariant", "paged-no-tokens"),
]
RAGGED = (CachedAttention, PackedAttention, PackedSoftmax, PagedAttention)
GARBAGE = [0, 1, -1, 7, 200, -(2**31), 2**31 - 1, 2**32 + 3, 2**63 - 1, -(2**63)]


def results(problem, inputs, device, **more):
    """The outputs but for caches, then any gradients, on the host."""
    inputs = [t.to(device, copy=True) for t in inputs]
    learned = [t.requires_grad_() for t in inputs if t.is_floating_point() and problem.learns]
    outputs = as_tuple(problem.function(te_softmax, **more)(*inputs))
    if not learned:
        return [t.cpu() for t in outputs][:-2]
    incoming = [torch.linspace(-1, 1, t.numel()).view(t.shape).to(t) for t in outputs]
    gradients = torch.autograd.grad(outputs, learned, incoming, allow_unused=bool(problem.slopes))
    return [t.detach().cpu() for t in (*outputs, *gradients) if t is not None]


def check_whole_results(problem, dtype, device):
    inputs = problem.inputs(dtype)
    drops = problem.learns and not problem.options.get("invariant")
    for more in [{}, {"dropout_p": 0.25}] if drops else [{}]:
        found = results(problem, inputs, device, **more)
        if problem.options.get("return_lse"):
            found[1] = found[1].clamp(min=0)  # an empty row's is -inf
        assert all(t.isfinite().all() for t in found)


@pytest.mark.parametrize("name", PROBLEMS)
def test_whole_results(name, dtype, device):
    check_whole_results(PROBLEMS[name], dtype, device)


@on_each_device(SOME_VARIANTS)
def test_whole_results_of_attention_variants(name, dtype, device):
    check_whole_results(VARIANTS[name], dtype, device)


@pytest.mark.parametrize(
    "name", [name for name, p in PROBLEMS.items() if isinstance(p, RAGGED) and p.batch < 50]
)
def test_any_lengths_and_offsets_leave_the_device_usable(name, dtype, device):
    check_spoiled_integers(PROBLEMS[name], random.Random(name), dtype, device)


@on_each_device([name for name in SOME_VARIANTS if name.startswith("paged")])
def test_any_table_for_attention_leaves_the_device_usable(name, dtype, device):
    check_spoiled_integers(VARIANTS[name], random.Random(name), dtype, device)


def check_spoiled_integers(problem, draw, dtype, device):
    inputs = problem.inputs(dtype)
    before = results(problem, inputs, device)[0]

    def spoiled(t):
        if t.dim() > 2 or t.dtype not in (torch.int32, torch.int64):
            return t
        values = [draw.choice([n, n + 1, draw.choice(GARBAGE)]) for n in t.flatten().tolist()]
        return torch.tensor(values).to(t.dtype).view(t.shape)

    calls = [[spoiled(t) for t in inputs] for _ in range(3)]
    if isinstance(problem, PagedAttention):  # bad lengths and offsets would hide a bad table
        calls += [[*inputs[:i], spoiled(inputs[i]), *inputs[i + 1 :]] for i in (5, 6, 7)]
    for call in calls:
        try:
            results(problem, call, device)
        except ValueError:
            assert device == "cpu"
    assert torch.equal(results(problem, inputs, device)[0], before)
