"""Random problems that between them reach every kernel, tile edge and argument."""

import math
from dataclasses import dataclass, field

import torch


@dataclass(frozen=True)
class Problem:
    """`mask` and `bias` are shapes. `padding` lists (batch, first, end) spans that the mask hides.

    The attention shape is (batch, heads, key heads, queries, keys, head size[, value size]); with
    `lengths`, keys is the capacity. The packed one is (heads, key heads, head size, value size,
    tail), and then `lengths` holds pairs of queries and keys.
    """

    operator: str
    shape: tuple
    options: dict = field(default_factory=dict)
    mask: tuple | None = None
    bias: tuple | None = None
    lengths: tuple | None = None
    bias_dtype: torch.dtype | None = None
    mask_dtype: torch.dtype = torch.bool
    padding: tuple = ()

    def inputs(self, dtype):
        def normal(*shape, spread=1.0):
            return (torch.randn(shape) * spread).to(dtype)

        if self.operator == "softmax":
            tensors = [normal(*self.shape, spread=3)]
        elif self.operator == "packed_softmax":
            size = self.shape[0] * sum(n * n for n in self.lengths)
            tensors = [normal(size, spread=3), torch.tensor(self.lengths, dtype=torch.int32)]
        elif self.operator == "packed_attention":
            heads, kv_heads, size, v_size, tail = self.shape
            cu_q, cu_k = torch.tensor([(0, 0), *self.lengths]).cumsum(0).T.contiguous()
            tensors = [normal(cu_q[-1] + tail, heads, size, spread=2)]
            tensors += [normal(cu_k[-1] + 2 * tail, kv_heads, n) for n in (size, v_size)]
            tensors += [cu_q.int(), cu_k.clone()]
        else:
            batch, heads, kv_heads, queries, keys, size, v_size = (*self.shape, self.shape[-1])[:7]
            new = queries if self.lengths else keys
            tensors = [normal(batch, heads, queries, size, spread=2)]
            tensors += [normal(batch, kv_heads, new, n) for n in (size, v_size)]
            if self.lengths:
                lengths = torch.tensor(self.lengths)
                stale = torch.arange(keys)[:, None] >= lengths[:, None, None, None]
                tensors += [
                    normal(batch, kv_heads, keys, n).masked_fill(stale, math.nan)
                    for n in (size, v_size)
                ]
                tensors.append(lengths)
        if self.mask:
            kept = torch.rand(self.mask) < 0.7
            for b, first, end in self.padding:
                kept[b, ..., first:end] = False
            tensors.append(
                kept.to(self.mask_dtype) * 256
                if self.mask_dtype == torch.int64
                else kept.to(self.mask_dtype)
            )
        if self.bias:
            bias = normal(*self.bias).to(self.bias_dtype or dtype)
            tensors.append(bias.masked_fill(torch.rand(self.bias) < 0.1, -math.inf))
        return tensors

    def function(self, module, **more):
        """The problem as a function of its inputs, with `module`'s operator."""

        def call(*tensors):
            tensors, options = list(tensors), self.options | more
            if self.operator == "packed_softmax":
                return module.packed_softmax(*tensors[:2], self.shape[0], *tensors[2:], **options)
            if self.bias:
                options["bias"] = tensors.pop()
            out = getattr(module, self.operator)(*tensors, **options)
            return (out, *tensors[3:5]) if self.operator == "cached_attention" else out

        return call


def _softmax(*shape, mask=None, bias=None, types=None, **options):
    return Problem("softmax", shape, options, mask, bias, **(types or {}))


def _packed(heads, *lengths, bias=False, types=None, **options):
    return Problem(
        "packed_softmax",
        (heads,),
        options,
        None,
        (sum(lengths),) if bias else None,
        lengths,
        **(types or {}),
    )


def _attention(*shape, mask=None, bias=None, lengths=None, types=None, **options):
    operator = "cached_attention" if lengths else "attention"
    return Problem(operator, shape, options, mask, bias, lengths, **(types or {}))


def _packed_attention(*shape, lengths, tail=0, **options):
    pairs = tuple(n if isinstance(n, tuple) else (n, n) for n in lengths)
    return Problem("packed_attention", (*(*shape, shape[-1])[:4], tail), options, lengths=pairs)


PADDING = {"padding": ((0, 0, 200), (1, 70, 330), (2, 130, 390), (3, 0, 390))}
FLOAT_BIAS = {"bias_dtype": torch.float32}
RARE_TYPES = {"bias_dtype": torch.float64, "mask_dtype": torch.int64}

SOFTMAX = {
    "plain": _softmax(2, 3, 17, 128, scale=0.3),
    "narrow": _softmax(5, 7, 3, causal=True),
    "odd": _softmax(2, 2, 9, 1001, mask=(2, 1, 1, 1001), bias=(2, 1, 1001), scale=0.7),
    "causal": _softmax(3, 200, 200, causal=True, scale=1 / 3),
    "top-left": _softmax(2, 70, 45, causal=True, align="top_left", mask=(70, 45)),
    "window": _softmax(2, 40, 333, window=(100, 7), bias=(40, 333), types=FLOAT_BIAS),
    "window-left-only": _softmax(50, 24, window=(3, None), align="top_left", scale=-1.5),
    "many-warps": _softmax(
        2, 5, 2500, causal=True, mask=(2500,), types={"mask_dtype": torch.uint8}
    ),
    "per-row": _softmax(3, 6, 40, mask=(3, 6, 1), bias=(6, 1)),
    "six-axes": _softmax(
        2, 3, 2, 2, 4, 19, mask=(2, 1, 2, 1, 4, 19), bias=(3, 1, 2, 1, 19), types=RARE_TYPES
    ),
    "widest-held": _softmax(3, 32768, bias=(32768,)),
    "streamed": _softmax(3, 70001, mask=(3, 70001), bias=(70001,), window=(50000, 0)),
    "packed": _packed(3, 5, 0, 64, 1, 131, 8, scale=0.5),
    "packed-bias": _packed(2, 33, 200, 0, 7, bias=True),
    "packed-long": _packed(1, 3, 1100, 40, 600, bias=True, scale=0.4, types=FLOAT_BIAS),
    "packed-short": _packed(4, *[n * 37 % 97 for n in range(40)], 700, scale=0.3),
    "packed-many": _packed(2, *[n % 11 for n in range(1300)], bias=True),
}

ATTENTION = {
    "plain": _attention(2, 3, 3, 130, 130, 64),
    "causal": _attention(1, 4, 2, 300, 300, 128, causal=True),
    "padded": _attention(3, 2, 2, 77, 150, 64, causal=True, mask=(3, 1, 1, 150)),
    "more-queries": _attention(1, 2, 1, 200, 70, 32, causal=True, scale=0.3),
    "top-left": _attention(2, 2, 2, 90, 140, 80, causal=True, align="top_left"),
    "window": _attention(1, 2, 2, 400, 400, 40, window=(70, 9)),
    "everything": _attention(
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
    "float-bias": _attention(1, 2, 2, 50, 70, 128, bias=(1, 70), types=FLOAT_BIAS),
    "rare-types": _attention(
        2, 2, 2, 33, 47, 16, mask=(33, 47), bias=(2, 1, 33, 1), types=RARE_TYPES
    ),
    "negative-scale": _attention(1, 1, 1, 40, 80, 8, scale=-0.5, causal=True),
    "size-256": _attention(1, 2, 1, 70, 100, 256, causal=True, mask=(100,)),
    "size-192-128": _attention(1, 2, 2, 70, 100, 192, 128, softcap=20.0),
    "wider-values": _attention(1, 2, 2, 40, 40, 24, 72),
    "odd-size": _attention(2, 2, 1, 37, 150, 13, 7, causal=True, bias=(150,)),
    "size-512": _attention(1, 2, 1, 9, 200, 512, mask=(9, 200)),
    "hidden-tiles": _attention(4, 2, 1, 140, 390, 64, mask=(4, 1, 1, 390), types=PADDING),
    "hidden-tiles-128": _attention(
        4, 1, 1, 390, 390, 128, mask=(4, 1, 1, 390), types=PADDING, causal=True
    ),
    "hidden-tiles-bias": _attention(
        4, 2, 2, 70, 390, 32, mask=(4, 1, 1, 390), bias=(70, 390), types=PADDING
    ),
    "hidden-tiles-few": _attention(4, 2, 2, 3, 390, 16, mask=(4, 1, 1, 390), types=PADDING),
    "shared-bias": _attention(3, 4, 2, 70, 90, 256, bias=(70, 90), causal=True),
    "bias-per-entry": _attention(2, 6, 3, 40, 130, 128, bias=(2, 1, 40, 130), softcap=4.0),
    "bias-per-key": _attention(2, 4, 2, 150, 70, 48, bias=(4, 1, 70)),
    "size-512-few-keys": _attention(2, 6, 2, 40, 16, 512, causal=True),
    "one-key-size-200": _attention(1, 2, 2, 9, 1, 200),
    "one-key": _attention(2, 4, 2, 70, 1, 64),
    "one-visible-key": _attention(1, 2, 1, 140, 140, 128, window=(0, 0)),
    "long-everything": _attention(
        2, 4, 2, 150, 200, 72, mask=(2, 1, 150, 200), bias=(4, 150, 200), softcap=3.0, causal=True
    ),
    "one-key-one-query": _attention(2, 2, 2, 1, 1, 40),
    "packed": _packed_attention(2, 2, 64, lengths=(130, 0, 1, 257, 64, 31), tail=5),
    "packed-causal": _packed_attention(4, 2, 128, lengths=(128, 200, 3), causal=True),
    "packed-cross": _packed_attention(
        3, 1, 40, 24, lengths=((5, 140), (0, 9), (150, 70), (7, 0)), tail=140, causal=True
    ),
    "packed-window": _packed_attention(
        2, 2, 256, lengths=((90, 130), 70), window=(20, 3), softcap=4.0, scale=0.1
    ),
    "packed-odd-size": _packed_attention(
        2, 1, 13, 150, lengths=(33, 100), window=(40, None), tail=1
    ),
    "packed-many": _packed_attention(2, 1, 8, lengths=[n % 7 for n in range(150)]),
    "one-query": _attention(2, 6, 2, 1, 1500, 64, mask=(2, 1, 1, 1500)),
    "decode": _attention(3, 4, 4, 1, 700, 64, lengths=(0, 699, 320), mask=(3, 1, 1, 700)),
    "decode-short": _attention(2, 2, 2, 1, 64, 8, lengths=(63, 5)),
    "decode-long": _attention(1, 8, 2, 1, 9000, 128, lengths=(8191,)),
    "decode-32-rows": _attention(
        2, 8, 1, 3, 400, 96, lengths=(62, 300), window=(100, 0), softcap=5.0
    ),
    "decode-71-heads": _attention(1, 71, 1, 2, 300, 64, lengths=(255,), bias=(71, 1, 300)),
    "decode-256": _attention(2, 4, 2, 16, 600, 256, 160, lengths=(584, 20), mask=(16, 600)),
    "decode-odd-size": _attention(2, 3, 1, 2, 300, 20, lengths=(127, 290), scale=0.2),
    "chunk": _attention(2, 4, 2, 100, 320, 64, lengths=(0, 217), mask=(2, 1, 1, 320)),
    "chunk-window": _attention(
        2, 2, 2, 40, 256, 128, 64, lengths=(216, 3), window=(33, None), bias=(40, 256)
    ),
}

PROBLEMS = {f"softmax-{k}": v for k, v in SOFTMAX.items()} | {
    f"attention-{k}": v for k, v in ATTENTION.items()
}
