"""Random problems that between them reach every kernel, tile edge and argument."""

import math
from functools import partial

import torch

import te_softmax
from support import reference
from support.paths import as_tuple


def _normal(dtype, *shape, spread=1.0):
    return (torch.randn(shape) * spread).to(dtype)


class Problem:
    """One call of an operator, whose tensors are drawn from torch's generator.

    `mask` and `bias` are shapes. `pattern(queries, keys)` draws each matrix of the mask, and
    `padding` lists (batch, first, end) spans that it hides. `sinks` is True, or values that repeat
    over the heads. `slopes` is the first head's, and each later head has half the last one's.
    Any other keyword goes to the operator.
    """

    operator: str
    learns = True

    def __init__(
        self,
        *,
        mask=None,
        bias=None,
        mask_dtype=torch.bool,
        bias_dtype=None,
        pattern=None,
        padding=(),
        sinks=None,
        slopes=None,
        sinks_dtype=None,
        **options,
    ):
        self.mask_shape, self.mask_dtype = mask, mask_dtype
        self.pattern, self.padding = pattern, padding
        self.bias_shape, self.bias_dtype = bias, bias_dtype
        self.sinks, self.sinks_dtype, self.slopes = sinks, sinks_dtype, slopes
        self.options = options

    def inputs(self, dtype):
        """The required tensors, then any mask, bias, sinks and slopes."""
        tensors = self._required_inputs(partial(_normal, dtype))
        if self.mask_shape:
            kept = torch.rand(self.mask_shape) < 0.7
            if self.pattern:
                for matrix in kept.view(-1, *kept.shape[-2:]):
                    matrix[:] = self.pattern(*matrix.shape)
            for b, first, end in self.padding:
                kept[b, ..., first:end] = False
            mask = kept.to(self.mask_dtype)
            # A kernel that read only the lowest byte would take 256 for false.
            tensors.append(mask * 256 if self.mask_dtype == torch.int64 else mask)
        if self.bias_shape:
            bias = _normal(dtype, *self.bias_shape).to(self.bias_dtype or dtype)
            tensors.append(bias.masked_fill(torch.rand(self.bias_shape) < 0.1, -math.inf))
        if self.sinks:
            sinks = torch.randn(self.heads) * 2 + 4
            if self.sinks is not True:
                sinks = torch.tensor(self.sinks * self.heads)[: self.heads]
            tensors.append(sinks.to(self.sinks_dtype or dtype))
        if self.slopes:
            tensors.append(self.slopes / 2 ** torch.arange(self.heads).remainder(8))
        return tensors

    def function(self, module, **more):
        """The problem as a function of its inputs, with `module`'s operator."""

        def call(*tensors):
            return self._call(getattr(module, self.operator), tensors, self.options | more)

        return call

    def _required_inputs(self, normal):
        raise NotImplementedError

    def _call(self, operator, tensors, options):
        tensors = list(tensors)
        if self.slopes:
            options["alibi_slopes"] = tensors.pop().detach()
        if self.sinks:
            options["sinks"] = tensors.pop()
        if self.bias_shape:
            options["bias"] = tensors.pop()
        return operator(*tensors, **options)


class Softmax(Problem):
    operator = "softmax"

    def __init__(self, *shape, **keywords):
        super().__init__(**keywords)
        self.shape = shape

    def _required_inputs(self, normal):
        return [normal(*self.shape, spread=3)]


class PackedSoftmax(Problem):
    operator = "packed_softmax"

    def __init__(self, heads, *, seqlens, key_bias=False, **keywords):
        super().__init__(bias=(sum(seqlens),) if key_bias else None, **keywords)
        self.batch, self.heads, self.seqlens = len(seqlens), heads, seqlens

    def _required_inputs(self, normal):
        scores = normal(self.heads * sum(n * n for n in self.seqlens), spread=3)
        return [scores, torch.tensor(self.seqlens, dtype=torch.int32)]

    def _call(self, operator, tensors, options):
        return operator(*tensors[:2], self.heads, *tensors[2:], **options)


class Attention(Problem):
    operator = "attention"

    def __init__(self, batch, heads, kv_heads, queries, keys, size, v_size=None, **keywords):
        super().__init__(**keywords)
        self.batch, self.heads, self.kv_heads = batch, heads, kv_heads
        self.queries, self.keys = queries, keys
        self.size, self.v_size = size, v_size or size

    def _required_inputs(self, normal):
        q = normal(self.batch, self.heads, self.queries, self.size, spread=2)
        return [q, *self._keys_and_values(normal, self.keys)]

    def _keys_and_values(self, normal, rows):
        return [normal(self.batch, self.kv_heads, rows, n) for n in (self.size, self.v_size)]


class CachedAttention(Attention):
    """`lengths` counts the tokens that each cache already holds. Its other slots hold NaN."""

    operator = "cached_attention"
    learns = False

    def __init__(
        self, batch, heads, kv_heads, tokens, capacity, size, v_size=None, *, lengths, **keywords
    ):
        super().__init__(batch, heads, kv_heads, tokens, tokens, size, v_size, **keywords)
        self.capacity, self.lengths = capacity, lengths

    def _required_inputs(self, normal):
        new, lengths = super()._required_inputs(normal), torch.tensor(self.lengths)
        stale = torch.arange(self.capacity)[:, None] >= lengths[:, None, None, None]
        caches = self._keys_and_values(normal, self.capacity)
        return [*new, *(cache.masked_fill(stale, math.nan) for cache in caches), lengths]

    def _call(self, operator, tensors, options):
        """The results, then both caches."""
        return *as_tuple(super()._call(operator, tensors, options)), *tensors[3:5]


class PackedAttention(Problem):
    """Each of `sequences` is (queries, keys), or one number for both.

    After the last one, q has `tail` unused tokens, and k and v twice as many.
    """

    operator = "packed_attention"

    def __init__(self, heads, kv_heads, size, v_size=None, *, sequences, tail=0, **keywords):
        super().__init__(**keywords)
        self.batch, self.heads, self.kv_heads = len(sequences), heads, kv_heads
        self.size, self.v_size = size, v_size or size
        self.sequences = [n if isinstance(n, tuple) else (n, n) for n in sequences]
        self.tail = tail

    def _required_inputs(self, normal):
        cu_q, cu_k = torch.tensor([(0, 0), *self.sequences]).cumsum(0).T.contiguous()
        q = normal(cu_q[-1] + self.tail, self.heads, self.size, spread=2)
        k, v = (
            normal(cu_k[-1] + 2 * self.tail, self.kv_heads, n) for n in (self.size, self.v_size)
        )
        return [q, k, v, cu_q.int(), cu_k.clone()]


class PagedAttention(Problem):
    """Each of `sequences` is (tokens in its pages, new tokens), and `tail` unused tokens follow.

    The pages are shuffled, and the first `shared` of each sequence are the same if they are full.
    Unused slots and pages hold NaN, and unused entries of the table hold anything.
    """

    operator = "paged_attention"
    learns = False

    def __init__(
        self,
        heads,
        kv_heads,
        size,
        v_size=None,
        *,
        sequences,
        page_size=16,
        shared=0,
        tail=0,
        index_dtype=torch.int32,
        **keywords,
    ):
        super().__init__(**keywords)
        self.batch, self.heads, self.kv_heads = len(sequences), heads, kv_heads
        self.size, self.v_size = size, v_size or size
        self.sequences, self.tail = list(sequences), tail
        self.page_size, self.shared, self.index_dtype = page_size, shared, index_dtype

    def _required_inputs(self, normal):
        lengths, new = torch.tensor(self.sequences).T
        table, filled = self._table(lengths[:, None], new[:, None])
        stale = torch.arange(self.page_size)[:, None] >= filled[:, None, None, None]
        total, sizes = int(new.sum()) + self.tail, (self.size, self.v_size)
        offsets = torch.cat([new.new_zeros(1), new.cumsum(0)])
        return [
            normal(total, self.heads, self.size, spread=2),
            *(normal(total, self.kv_heads, n) for n in sizes),
            *(
                normal(len(filled), self.kv_heads, self.page_size, n).masked_fill(stale, math.nan)
                for n in sizes
            ),
            *(t.to(self.index_dtype).contiguous() for t in (table, lengths, offsets)),
        ]

    def _table(self, lengths, new):
        """The table, and how many slots of each page are filled. The first and last are unused."""
        starts = torch.arange(0, int((lengths + new).max()) + 1, self.page_size)
        left = (self.options.get("window") or [None])[0]
        first_seen = 0 if left is None else lengths - left
        used = (new > 0) & (starts < lengths + new) & (starts + self.page_size > first_seen)
        filled = (lengths - starts).clamp(0, self.page_size)
        entries = torch.arange(len(starts))
        common = used & (entries < self.shared) & (filled == self.page_size)
        own = used & ~common
        pages = torch.randperm(int(own.sum()) + self.shared) + 1
        garbage = torch.tensor([0, -1, len(pages) + 1, len(pages) + 2, 2**31 - 1, -(2**31)])
        table = garbage[torch.randint(len(garbage), used.shape)]
        table[own] = pages[self.shared :]
        table[common] = pages[entries.expand_as(used)[common]]
        return table, filled.new_zeros(len(pages) + 2).index_put((table[used],), filled[used])

    def _call(self, operator, tensors, options):
        """The results, then both pools of pages."""
        return *as_tuple(super()._call(operator, tensors, options)), *tensors[3:5]


class QuantisedPagedAttention(PagedAttention):
    """Its pages have 8 bits. Their scales follow the offsets, and end the results."""

    def _required_inputs(self, normal):
        q, k, v, *pools, table, lengths, offsets = super()._required_inputs(normal)
        pages, scales = zip(*map(reference.in_8_bits, pools), strict=True)
        return [q, k, v, *pages, table, lengths, offsets, *scales]

    def _call(self, operator, tensors, options):
        options = options | {"k_scales": tensors[8], "v_scales": tensors[9]}
        return *super()._call(operator, (*tensors[:8], *tensors[10:]), options), *tensors[8:10]


PADDING = ((0, 0, 200), (1, 70, 330), (2, 130, 390), (3, 0, 390))
EXTRAS = {"sinks": True, "slopes": 0.3, "return_lse": True}
RARE_TYPES = {"bias_dtype": torch.float64, "mask_dtype": torch.int64}

SOFTMAX = {
    "plain": Softmax(2, 3, 17, 128, scale=0.3),
    "narrow": Softmax(5, 7, 3, causal=True),
    "odd": Softmax(2, 2, 9, 1001, mask=(2, 1, 1, 1001), bias=(2, 1, 1001), scale=0.7),
    "causal": Softmax(3, 200, 200, causal=True, scale=1 / 3),
    "top-left": Softmax(2, 70, 45, causal=True, align="top_left", mask=(70, 45)),
    "window": Softmax(2, 40, 333, window=(100, 7), bias=(40, 333), bias_dtype=torch.float32),
    "window-left-only": Softmax(50, 24, window=(3, None), align="top_left", scale=-1.5),
    "many-warps": Softmax(2, 5, 2500, causal=True, mask=(2500,), mask_dtype=torch.uint8),
    "per-row": Softmax(3, 6, 40, mask=(3, 6, 1), bias=(6, 1)),
    "six-axes": Softmax(
        2, 3, 2, 2, 4, 19, mask=(2, 1, 2, 1, 4, 19), bias=(3, 1, 2, 1, 19), **RARE_TYPES
    ),
    "widest-held": Softmax(3, 32768, bias=(32768,)),
    "streamed": Softmax(3, 70001, mask=(3, 70001), bias=(70001,), window=(50000, 0)),
    "packed": PackedSoftmax(3, seqlens=[5, 0, 64, 1, 131, 8], scale=0.5),
    "packed-bias": PackedSoftmax(2, seqlens=[33, 200, 0, 7], key_bias=True),
    "packed-long": PackedSoftmax(
        1, seqlens=[3, 1100, 40, 600], key_bias=True, scale=0.4, bias_dtype=torch.float32
    ),
    "packed-short": PackedSoftmax(4, seqlens=[*[n * 37 % 97 for n in range(40)], 700], scale=0.3),
    "packed-many": PackedSoftmax(2, seqlens=[n % 11 for n in range(1300)], key_bias=True),
}

ATTENTION = {
    "plain": Attention(2, 3, 3, 130, 130, 64),
    "causal": Attention(1, 4, 2, 300, 300, 128, causal=True),
    "padded": Attention(3, 2, 2, 77, 150, 64, causal=True, mask=(3, 1, 1, 150)),
    "more-queries": Attention(1, 2, 1, 200, 70, 32, causal=True, scale=0.3),
    "top-left": Attention(2, 2, 2, 90, 140, 80, causal=True, align="top_left"),
    "window": Attention(1, 2, 2, 400, 400, 40, window=(70, 9)),
    "everything": Attention(
        2,
        4,
        2,
        65,
        131,
        64,
        mask=(2, 1, 65, 131),
        bias=(4, 65, 131),
        softcap=3.0,
        window=(90, None),
    ),
    "float-bias": Attention(1, 2, 2, 50, 70, 128, bias=(1, 70), bias_dtype=torch.float32),
    "rare-types": Attention(2, 2, 2, 33, 47, 16, mask=(33, 47), bias=(2, 1, 33, 1), **RARE_TYPES),
    "negative-scale": Attention(1, 1, 1, 40, 80, 8, scale=-0.5, causal=True),
    "size-256": Attention(1, 2, 1, 70, 100, 256, causal=True, mask=(100,)),
    "size-192-128": Attention(1, 2, 2, 70, 100, 192, 128, softcap=20.0),
    "wider-values": Attention(1, 2, 2, 40, 40, 24, 72),
    "odd-size": Attention(2, 2, 1, 37, 150, 13, 7, causal=True, bias=(150,)),
    "size-512": Attention(1, 2, 1, 9, 200, 512, mask=(9, 200)),
    "hidden-tiles": Attention(4, 2, 1, 140, 390, 64, mask=(4, 1, 1, 390), padding=PADDING),
    "hidden-tiles-128": Attention(
        4, 1, 1, 390, 390, 128, mask=(4, 1, 1, 390), causal=True, padding=PADDING
    ),
    "hidden-tiles-bias": Attention(
        4, 2, 2, 70, 390, 32, mask=(4, 1, 1, 390), bias=(70, 390), padding=PADDING
    ),
    "hidden-tiles-few": Attention(4, 2, 2, 3, 390, 16, mask=(4, 1, 1, 390), padding=PADDING),
    "shared-bias": Attention(3, 4, 2, 70, 90, 256, bias=(70, 90), causal=True),
    "bias-per-entry": Attention(2, 6, 3, 40, 130, 128, bias=(2, 1, 40, 130), softcap=4.0),
    "bias-per-key": Attention(2, 4, 2, 150, 70, 48, bias=(4, 1, 70)),
    "size-512-few-keys": Attention(2, 6, 2, 40, 16, 512, causal=True),
    "one-key-size-200": Attention(1, 2, 2, 9, 1, 200),
    "one-key": Attention(2, 4, 2, 70, 1, 64),
    "one-visible-key": Attention(1, 2, 1, 140, 140, 128, window=(0, 0)),
    "long-everything": Attention(
        2, 4, 2, 150, 200, 72, mask=(2, 1, 150, 200), bias=(4, 150, 200), softcap=3.0, causal=True
    ),
    "one-key-one-query": Attention(2, 2, 2, 1, 1, 40),
    "packed": PackedAttention(2, 2, 64, sequences=(130, 0, 1, 257, 64, 31), tail=5),
    "packed-causal": PackedAttention(4, 2, 128, sequences=(128, 200, 3), causal=True),
    "packed-cross": PackedAttention(
        3, 1, 40, 24, sequences=((5, 140), (0, 9), (150, 70), (7, 0)), tail=140, causal=True
    ),
    "packed-window": PackedAttention(
        2, 2, 256, sequences=((90, 130), 70), window=(20, 3), softcap=4.0, scale=0.1
    ),
    "packed-odd-size": PackedAttention(
        2, 1, 13, 150, sequences=(33, 100), window=(40, None), tail=1
    ),
    "packed-many": PackedAttention(2, 1, 8, sequences=[n % 7 for n in range(150)]),
    "one-query": Attention(2, 6, 2, 1, 1500, 64, mask=(2, 1, 1, 1500)),
    "decode": CachedAttention(3, 4, 4, 1, 700, 64, lengths=(0, 699, 320), mask=(3, 1, 1, 700)),
    "decode-short": CachedAttention(2, 2, 2, 1, 64, 8, lengths=(63, 5)),
    "decode-long": CachedAttention(1, 8, 2, 1, 9000, 128, lengths=(8191,)),
    "decode-32-rows": CachedAttention(
        2, 8, 1, 3, 400, 96, lengths=(62, 300), window=(100, 0), softcap=5.0
    ),
    "decode-71-heads": CachedAttention(1, 71, 1, 2, 300, 64, lengths=(255,), bias=(71, 1, 300)),
    "decode-256": CachedAttention(2, 4, 2, 16, 600, 256, 160, lengths=(584, 20), mask=(16, 600)),
    "decode-odd-size": CachedAttention(2, 3, 1, 2, 300, 20, lengths=(127, 290), scale=0.2),
    "chunk": CachedAttention(2, 4, 2, 100, 320, 64, lengths=(0, 217), mask=(2, 1, 1, 320)),
    "chunk-window": CachedAttention(
        2, 2, 2, 40, 256, 128, 64, lengths=(216, 3), window=(33, None), bias=(40, 256)
    ),
    "extras": Attention(2, 6, 2, 70, 50, 32, mask=(2, 1, 1, 50), causal=True, **EXTRAS),
    "packed-extras": PackedAttention(
        6, 3, 16, sequences=((9, 70), 0, (40, 0), 33), tail=2, **EXTRAS
    ),
    "decode-extras": CachedAttention(2, 4, 2, 1, 300, 64, lengths=(299, 70), **EXTRAS),
    "paged": PagedAttention(
        4, 2, 64, sequences=((70, 1), (5, 0), (40, 50), (0, 3)), shared=2, tail=2
    ),
    "paged-extras": PagedAttention(
        4, 2, 32, 16, sequences=((150, 2), (31, 1)), window=(40, None), **EXTRAS
    ),
}

PROBLEMS = {f"softmax-{k}": v for k, v in SOFTMAX.items()} | {
    f"attention-{k}": v for k, v in ATTENTION.items()
}

# Each operator with its optional inputs, for tests that are too slow to run on every problem.
FEW_PROBLEMS = [
    "softmax-odd",
    "softmax-packed-bias",
    "attention-everything",
    "attention-packed-cross",
    "attention-decode",
    "attention-chunk",
]


def function_and_inputs(name, device, dtype=torch.float32):
    problem = PROBLEMS[name]
    return problem.function(te_softmax), [t.to(device) for t in problem.inputs(dtype)]
