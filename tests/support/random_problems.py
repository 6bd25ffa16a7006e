"""Problems drawn from a seed: any operator, shape, type, layout and mask kind."""

import random

import torch

from support.problems import (
    Attention,
    CachedAttention,
    PackedAttention,
    PackedSoftmax,
    PagedAttention,
    Softmax,
)
from support.variants import blocks, corners, holes, window


def _length(draw, longest=300):
    """Often beside a multiple of 16, where tiles end."""
    edge = 16 * draw.randint(1, longest // 16) + draw.randint(-1, 1)
    return draw.choice([draw.randint(1, 17), draw.randint(1, longest), edge])


def _band(draw):
    window = tuple(draw.choice([None, 0, _length(draw)]) for _ in range(2))
    return {
        "causal": draw.random() < 0.4,
        "window": draw.choice([None, None, window]),
        "align": draw.choice(["bottom_right", "top_left"]),
    }


def _mask_and_bias(draw, scores):
    def broadcast():
        shape = [n if draw.random() < 0.6 else 1 for n in scores]
        return tuple(shape[draw.choice([0, draw.randrange(len(shape))]) :])

    padding = (scores[0], *[1] * (len(scores) - 2), scores[-1])
    dense = (*(draw.choice([1, n]) for n in scores[:-2]), *scores[-2:])
    mask = draw.choice([None, None, padding, broadcast(), dense])
    return {
        "mask": mask,
        "pattern": draw.choice([None, blocks, corners, holes, window]) if mask is dense else None,
        "bias": draw.choice([None, None, broadcast()]),
        "mask_dtype": draw.choice([torch.bool, torch.bool, torch.uint8, torch.int64]),
        "bias_dtype": draw.choice([None, torch.float32]),
    }


def _heads(draw):
    """Query heads, key heads, head size and value size."""
    kv_heads = draw.randint(1, 3)
    sizes = [draw.choice([64, 128, 8 * draw.randint(1, 32), draw.randint(2, 300)]) for _ in "kv"]
    return kv_heads * draw.choice([1, 1, 2, 3, 7]), kv_heads, sizes[0], draw.choice(sizes)


def _score(draw, heads):
    # The gradient of a few sinks is a few numbers, where plain PyTorch may be exact by luck.
    has_sinks = heads >= 4 and draw.random() < 0.6
    return {
        "scale": draw.choice([None, None, draw.uniform(-0.2, 0.2)]),
        "softcap": draw.choice([None, None, None, draw.uniform(1, 30)]),
        "sinks": has_sinks,
        "slopes": draw.choice([None, None, draw.uniform(-0.05, 1)]),
        "return_lse": draw.random() < 0.3,
        "invariant": draw.random() < 0.2,
    }


def _softmax(draw):
    leading = [draw.randint(1, 3) for _ in range(draw.randint(0, 3))]
    shape = (*leading, _length(draw, 70), _length(draw, draw.choice([300, 5000])))
    options = {"scale": draw.uniform(-2, 2), **_band(draw)}
    return Softmax(*shape, **options, **_mask_and_bias(draw, shape))


def _packed_softmax(draw):
    lengths = (
        *(draw.choice([0, _length(draw, 100)]) for _ in range(draw.randint(0, 40))),
        _length(draw),
    )
    key_bias, scale = draw.choice([False, True]), draw.uniform(-2, 2)
    return PackedSoftmax(draw.randint(1, 3), seqlens=lengths, key_bias=key_bias, scale=scale)


def _attention(draw):
    batch, (heads, kv_heads, *sizes) = draw.randint(1, 3), _heads(draw)
    queries, keys = _length(draw), _length(draw, 600)
    options = (
        _score(draw, heads) | _band(draw) | _mask_and_bias(draw, (batch, heads, queries, keys))
    )
    return Attention(batch, heads, kv_heads, queries, keys, *sizes, **options)


def _cached_attention(draw):
    batch, (heads, kv_heads, *sizes) = draw.randint(1, 4), _heads(draw)
    queries, room = draw.choice([1, _length(draw, 100)]), _length(draw, 1500)
    capacity = queries + room
    options = _score(draw, heads) | {"window": _band(draw)["window"]}
    lengths = [draw.choice([0, room, draw.randint(0, room)]) for _ in range(batch)]
    options |= _mask_and_bias(draw, (batch, heads, queries, capacity))
    return CachedAttention(
        batch, heads, kv_heads, queries, capacity, *sizes, lengths=lengths, **options
    )


def _packed_attention(draw):
    def pair():
        queries = _length(draw, 200)
        return draw.choice([(queries, queries), (queries, _length(draw)), (0, 3), (2, 0)])

    heads, tail = _heads(draw), draw.choice([0, _length(draw, 100)])
    options = _score(draw, heads[0]) | _band(draw)
    del options["align"]
    sequences = (*(pair() for _ in range(draw.randint(0, 4))), (_length(draw), _length(draw)))
    return PackedAttention(*heads, sequences=sequences, tail=tail, **options)


def _paged_attention(draw):
    counts = draw.choice([[1], [0, 1], [0, 1, 1, _length(draw, 17), _length(draw, 200)]])
    sequences = [
        (draw.choice([0, _length(draw, 1000)]), draw.choice(counts))
        for _ in range(draw.randint(0, 5))
    ]
    sequences.insert(draw.randint(0, len(sequences)), (_length(draw), counts[-1]))
    heads = _heads(draw)
    return PagedAttention(
        *heads,
        sequences=sequences,
        page_size=16 << draw.randint(0, 4),
        shared=draw.randint(0, 3),
        tail=draw.choice([0, 0, _length(draw, 100)]),
        index_dtype=draw.choice([torch.int32, torch.int64]),
        window=_band(draw)["window"],
        **_score(draw, heads[0]),
    )


def drawn(seed, *, learns=False):
    """A problem, and its inputs. One that `learns` has no cache, and so has gradients."""
    makers = [_softmax, _packed_softmax, _attention, _packed_attention]
    makers += [_attention] if learns else [_cached_attention, _paged_attention]
    draw = random.Random(seed)
    torch.manual_seed(seed)
    problem = makers[seed % len(makers)](draw)
    return problem, problem.inputs(draw.choice([torch.float32, torch.float16, torch.bfloat16]))


def scattered(tensors, seed):
    """The same values, with axes in any order, gaps and offsets. The gaps hold NaN or ones."""
    draw = random.Random(seed)

    def scatter(t):
        order = draw.sample(range(t.dim() - 1), t.dim() - 1)
        order.insert(draw.choice([len(order), len(order), 0]), t.dim() - 1)
        cuts = [
            slice(first := draw.choice([0, 0, 0, 1, 8]), first + step * t.shape[axis], step)
            for axis in order
            for step in [draw.choice([1, 1, 1, 1, 2])]
        ]
        shape = [cut.stop + draw.choice([0, 0, 3]) for cut in cuts]
        whole = t.new_full(shape, torch.nan if t.is_floating_point() else 1)
        return whole[tuple(cuts)].permute([order.index(a) for a in range(t.dim())]).copy_(t)

    return [scatter(t) for t in tensors]
