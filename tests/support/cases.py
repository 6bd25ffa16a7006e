"""Small inputs for faults known from fused softmax and attention, with their right answers.

A probe is attention with q = k = 0, so each output is the mean of the values its query may see.
"""

import math
from functools import partial

import pytest
import torch

from te_softmax import (
    attention,
    cached_attention,
    packed_attention,
    packed_softmax,
    paged_attention,
    softmax,
)

NAN, INF = math.nan, math.inf
# These two reach every kernel; bfloat16 is covered by the accuracy tests.
in_fp32_and_fp16 = pytest.mark.parametrize(
    "dtype", [torch.float32, torch.float16], ids=["fp32", "fp16"]
)


def values(*per_key, size=8):
    return torch.tensor(per_key, dtype=torch.float32).reshape(1, 1, -1, 1).repeat(1, 1, 1, size)


def probe(queries, *per_key):
    return [torch.zeros(1, 1, queries, 8), torch.zeros(1, 1, len(per_key), 8), values(*per_key)]


def packed(*tensors):
    return [t[0].transpose(0, 1) for t in tensors]


def keep(*flags):
    return torch.tensor(flags, dtype=torch.bool)


def with_row(inputs, index, row, value):
    inputs[index][:, :, row] = value
    return inputs


def step(*inputs, **options):
    return cached_attention(*inputs, **options), *inputs[3:5]


def paged_step(*inputs, **options):
    return paged_attention(*inputs, **options), *inputs[3:5]


def pages(*stored):
    """Pages of keys and of values. Each is given as its first values, and is NaN after them."""
    v = torch.cat([values(*page, *[NAN] * (16 - len(page))) for page in stored])
    return [v * 0, v]


def taking(function, *names, **options):
    """`function` with its last tensors passed as these keywords."""

    def call(*inputs):
        split = len(inputs) - len(names)
        return function(*inputs[:split], **dict(zip(names, inputs[split:], strict=True)), **options)

    return call


def lse_of(*inputs, operator=attention, **options):
    return operator(*inputs, return_lse=True, **options)[1]


def typed(inputs, dtype):
    return [t.to(dtype) if t.is_floating_point() else t for t in inputs]


def close(actual, wanted):
    wanted = torch.as_tensor(wanted).to(actual.dtype).expand(actual.shape)
    torch.testing.assert_close(
        actual, wanted, rtol=2 * torch.finfo(actual.dtype).eps, atol=0, equal_nan=True
    )


causal = partial(attention, causal=True)
T = torch.tensor

# name: (function, inputs, right answer)
CASES = {
    "empty row": (softmax, [torch.zeros(1, 1, 2, 4), keep([1], [0])], [[0.25], [0]]),
    "left padding": (causal, [*probe(3, 9, 2, 4), keep(0, 1, 1)], values(0, 2, 3)),
    "mask leak": (
        partial(softmax, causal=True),
        [T([[-20000.0, 0], [0, 0]])],
        [[1, 0], [0.5, 0.5]],
    ),
    "causal, one query": (causal, probe(1, 0, 2, 4, 6), values(3)),
    "causal, two queries": (causal, probe(2, 0, 2, 4, 6), values(2, 3)),
    "causal, top left": (partial(causal, align="top_left"), probe(2, 0, 2, 4, 6), values(0, 1)),
    "more queries than keys": (causal, probe(3, 2, 4), values(0, 2, 3)),
    "window edge": (partial(causal, window=(1, 0)), probe(4, 0, 2, 4, 6), values(0, 1, 3, 5)),
    "huge window": (partial(attention, window=(2**63, 2**63)), probe(2, 2, 4), values(3, 3)),
    "mask with holes": (attention, [*probe(1, 10, 2, 20, 4), T([0, 1, 0, 1])], values(3)),
    "head order": (
        attention,
        [torch.zeros(1, 4, 1, 8), torch.zeros(1, 2, 1, 8), values(10, 20).transpose(1, 2)],
        values(10, 10, 20, 20).transpose(1, 2),
    ),
    "empty past": (
        lambda q, k, v, past: causal(q, torch.cat([past, k], 2), torch.cat([past, v], 2)),
        [*probe(2, 2, 4), torch.zeros(1, 1, 0, 8)],
        values(2, 3),
    ),
    "no keys": (attention, probe(2), values(0, 0)),
    "no queries": (causal, probe(0, 1, 2), 0),
    "no batch": (causal, [t[:0] for t in probe(2, 1, 2)], 0),
    "no heads": (causal, [t[:, :0] for t in probe(2, 1, 2)], 0),
    "no head size": (
        attention,
        [torch.zeros(1, 1, 1, 0), torch.zeros(1, 1, 2, 0), values(1, 3)],
        2,
    ),
    "no scores": (partial(softmax, causal=True), [torch.zeros(2, 3, 0)], 0),
    "one axis": (partial(softmax, window=(1, 0)), [torch.zeros(3)], [0, 0.5, 0.5]),
    "fp16 overflow": (
        attention,
        [values(40, size=64), values(40, 40, size=64), values(1, 3, size=64)],
        2,
    ),
    "huge scores": (
        attention,
        [values(*[3e4] * 20, size=64), values(3e4, 3e4, 2e4, size=64), values(1, 3, 9, size=64)],
        2,
    ),
    "hidden NaN score": (softmax, [T([[NAN, 0, INF, 0]]), keep(0, 1, 0, 1)], [0, 0.5, 0, 0.5]),
    "hidden NaN key": (attention, [*with_row(probe(20, 9, 2, 4), 1, 0, NAN), keep(0, 1, 1)], 3),
    "future NaN key": (causal, with_row(probe(2, 2, 4), 1, 1, NAN), values(2, NAN)),
    "bias hides NaN": (
        lambda x, b: softmax(x, bias=b),
        [T([[NAN, 0, 0]]), T([-INF, 0, 0])],
        [0, 0.5, 0.5],
    ),
    "bias hides NaN key": (
        lambda q, k, v, b: attention(q, k, v, bias=b),
        [*with_row(probe(20, 9, 2, 4), 1, 0, NAN), T([-INF, 0, 0])],
        3,
    ),
    "mask hides NaN bias": (
        lambda x, m, b: softmax(x, m, bias=b),
        [torch.zeros(1, 2), keep(0, 1), T([NAN, 0])],
        [0, 1],
    ),
    "lowest bias is not hidden": (
        lambda q, k, v: attention(
            q, k, v, bias=q.new_full((2,), torch.finfo(torch.float32).min, dtype=torch.float32)
        ),
        probe(20, 2, 4),
        3,
    ),
    "row of -inf": (softmax, [T([[-INF, -INF], [-INF, 0]])], [[0, 0], [0, 1]]),
    "visible NaN": (
        partial(softmax, causal=True),
        [T([[NAN, 0, 0], [0, 0, 0], [-INF, NAN, -INF]])],
        [[NAN] * 3, [0.5, 0.5, 0], [NAN] * 3],
    ),
    "only NaN": (attention, with_row(probe(20, 1), 1, 0, NAN), NAN),
    "scale of zero": (
        partial(causal, scale=0.0),
        [values(1, 2), values(5, -7), values(2, 4)],
        values(2, 3),
    ),
    "empty sequence": (
        lambda x, n: packed_softmax(x, n, 1),
        [torch.zeros(5), T([0, 2, 0, 1, 0])],
        [0.5, 0.5, 0.5, 0.5, 1],
    ),
    "empty sequence in attention": (
        packed_attention,
        [*packed(*probe(2, 9, 2, 4, 9)), T([0, 0, 2, 2]), T([0, 1, 3, 4])],
        3,
    ),
    "packed tail": (
        packed_attention,
        [*packed(*[values(0, 0, 0, 0, NAN, NAN)] * 2, values(1, 3, 5, 7, NAN, NAN)), T([0, 2, 4])],
        *packed(values(2, 2, 6, 6, 0, 0)),
    ),
    "NaN stays in its sequence": (
        packed_attention,
        [*packed(*probe(4, NAN, NAN, NAN, 5)), T([0, 3, 4])],
        *packed(values(NAN, NAN, NAN, 5)),
    ),
    "packed causal alignment": (
        partial(packed_attention, causal=True),
        [*packed(*probe(4, 0, 2, 4, 2, 4)), T([0, 1, 4]), T([0, 3, 5])],
        *packed(values(2, 0, 2, 3)),
    ),
    "only a tail": (packed_attention, [*packed(*probe(2, 1, 2)), T([0])], 0),
    "no packed keys": (packed_attention, [*packed(*probe(2)), T([0, 2]), T([0, 0])], 0),
    "no tokens": (packed_attention, [*packed(*probe(0)), T([0, 0])], 0),
    "no sequences": (lambda x, n: packed_softmax(x, n, 2), [torch.zeros(0), T([0, 0])], 0),
    "packed empty row": (
        lambda x, n, b: packed_softmax(x, n, 1, b),
        [torch.zeros(5), T([1, 2]), T([-INF, 0, -INF])],
        [0, 1, 0, 1, 0],
    ),
    "sink takes weight": (
        taking(causal, "sinks"),
        [*probe(4, 2, 4, 6), T([0.0])],
        values(0, 1, 2, 3),
    ),
    "sinks of shared heads, not scaled or capped": (
        taking(attention, "sinks", scale=1e-3, softcap=1.0),
        [
            torch.zeros(1, 4, 1, 8),
            torch.zeros(1, 2, 1, 8),
            values(10, 20).transpose(1, 2),
            T([0, -INF, 1000, 0]),
        ],
        values(5, 10, 0, 10).transpose(1, 2),
    ),
    "no sink and no key": (taking(attention, "sinks"), [*probe(1, 2), keep(0), T([-INF])], 0),
    "steep slope finds the position": (
        taking(attention, "alibi_slopes", softcap=1.0),
        [*probe(2, 0, 2, 4, 6), T([1000.0])],
        values(4, 6),
    ),
    "slope from the top left, on both sides": (
        taking(attention, "alibi_slopes", align="top_left"),
        [*probe(3, 2, 9, 4), keep(1, 0, 1), T([1000.0])],
        values(2, 3, 4),
    ),
    "slope in each sequence": (
        taking(packed_attention, "alibi_slopes"),
        [*packed(*probe(4, 0, 2, 4, 6, 8)), T([0, 1, 4]), T([0, 3, 5]), T([1000.0])],
        *packed(values(4, 6, 6, 8)),
    ),
    "slope and window in a cache": (
        taking(step, "alibi_slopes", window=(1, 0)),
        [
            *probe(2, 4, 6),
            values(0, 0, NAN, NAN, NAN),
            values(9, 2, NAN, NAN, NAN),
            T([2]),
            T([-1000.0]),
        ],
        values(2, 4),
    ),
    "lse of an empty row": (partial(lse_of, causal=True), probe(2, 5), [-INF, 0]),
    "lse with no keys is the sink": (taking(lse_of, "sinks"), [*probe(2), T([3.0])], 3),
    "lse of a tail": (
        partial(lse_of, operator=packed_attention),
        [*packed(*probe(2, 1, 2)), T([0, 1])],
        [[0], [-INF]],
    ),
    "lse of a tail is the sink": (
        taking(lse_of, "sinks", operator=packed_attention),
        [*packed(*probe(2, 1, 2)), T([0]), T([-3.0])],
        -3,
    ),
    "lse of no queries": (lse_of, probe(0, 1, 2), 0),
    "shared page, new page and tail": (
        paged_step,
        [
            *packed(*probe(3, 20, 6, NAN)),
            *pages([], [3] * 16, [21]),
            *(T([[1, 0, -7], [99, 99, 99], [1, 2, 99]]), T([16, 5, 17]), T([0, 1, 1, 2])),
        ],
        *packed(values(4, 25 / 6, 0)),
    ),
    "page behind the window": (
        taking(paged_step, "sinks", window=(2, 0)),
        [
            *packed(*probe(2, 6, 10)),
            *pages([1000, 2, 4]),
            T([[-1, 0]]),
            T([19]),
            T([0, 2]),
            T([0.0]),
        ],
        *packed(values(3, 5)),
    ),
    "no paged sequences": (
        paged_step,
        [
            *packed(*probe(2, 1, 2)),
            *pages([]),
            torch.zeros(0, 0).int(),
            torch.zeros(0).int(),
            T([0]),
        ],
        0,
    ),
}


LAYOUTS = {
    "transposed": lambda t: t.mT.contiguous().mT,
    "tokens first": lambda t: t.transpose(1, 2).contiguous().transpose(1, 2),
    "one element in": lambda t: torch.cat([t.flatten()[:1], t.flatten()])[1:].view(t.shape),
    "sliced": lambda t: torch.cat([t, t[..., :3]], -1)[..., : t.shape[-1]],
    "every other": lambda t: t.repeat_interleave(2, -1)[..., ::2],
}
