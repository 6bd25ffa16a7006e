"""Problems for attention's variants, on every kernel that has them. Only our kernels run these."""

import math
from functools import partial

import pytest
import torch

from support.problems import (
    EXTRAS,
    Attention,
    CachedAttention,
    PackedAttention,
    PagedAttention,
)
from support.reference import offsets_from_keys


def documents(queries, keys):
    document = (torch.rand(keys) < 4 / keys).cumsum(0)
    return (document[-queries:, None] == document) & (offsets_from_keys(queries, keys) >= 0)


def window(queries, keys):
    return (offsets_from_keys(queries, keys) - 45).abs() <= 45


def blocks(queries, keys, size=64, share=0.4):
    kept = torch.rand(queries // size + 1, keys // size + 1) < share
    return kept[torch.arange(queries)[:, None] // size, torch.arange(keys) // size]


def corners(queries, keys):
    """Blocks that are hidden or visible but for one of their corners, which a summary may miss."""
    row, column = (
        (torch.arange(n) % 64 % 63 == 0) | (torch.arange(n) == n - 1) for n in (queries, keys)
    )
    return blocks(queries, keys) ^ (row[:, None] & column & (torch.rand(queries, keys) < 0.2))


def holes(queries, keys):
    """Random, with single rows, runs of 128 rows and blocks that are all hidden."""
    rows = (torch.rand(queries) < 0.9) & (torch.arange(queries) // 128 != 1)
    return (torch.rand(queries, keys) < 0.5) & rows[:, None] & blocks(queries, keys, 128, 0.7)


def ragged(count, longest, new=(1,)):
    return [(n * 7919 % longest, new[n % len(new)]) for n in range(count)]


# Batch, heads, key heads, queries, keys and head size, by the CUDA kernel that they reach.
SHAPES = {
    "prefill-64": (2, 4, 2, 200, 330, 64),
    "prefill-128": (1, 6, 2, 260, 190, 128),  # under a causal mask, the first rows are empty
    "prefill-256": (1, 4, 2, 140, 200, 256),
    "few-rows": (2, 5, 5, 70, 150, 80),  # float32 is not split beforehand
    "decode": (2, 6, 3, 3, 700, 128),
    "general": (2, 4, 2, 50, 150, 20),
}
FEATURES = {
    "sinks": {"sinks": True, "causal": True},
    "extreme-sinks": {"sinks": [-math.inf, 3.0, 300.0, -1e4], "causal": True, "return_lse": True},
    "slopes": {"slopes": 0.5},
    "causal-slopes": {"slopes": 0.5, "causal": True},
    "window-slopes": {"slopes": -0.05, "window": (70, 9), "align": "top_left"},
    "lse": {"return_lse": True, "causal": True},
    "softcap": {"softcap": 5.0, "causal": True},
    "invariant": {"invariant": True, "window": (150, 20), **EXTRAS},
}
SCORES = {
    f"{kernel}-{feature}": Attention(*shape, **options)
    for kernel, shape in SHAPES.items()
    for feature, options in FEATURES.items()
}
for kernel, shape in SHAPES.items():
    batch, heads, _, queries, keys, _ = shape
    padding = {"mask": (batch, 1, 1, keys), "padding": ((0, 0, 70), (-1, keys - 66, keys))}
    dense = {"mask": (batch, 1, queries, keys), "bias": (heads, queries, keys), "softcap": 4.0}
    SCORES[f"{kernel}-padded-extras"] = Attention(*shape, **padding, **EXTRAS)
    SCORES[f"{kernel}-dense-extras"] = Attention(*shape, **dense, window=(140, 30), **EXTRAS)
    SCORES[f"{kernel}-dense-invariant"] = Attention(*shape, **dense, invariant=True)

SEQUENCES = (130, 0, 1, (70, 257), (140, 20), (3, 0))
SCORES |= {
    "packed-sinks": PackedAttention(4, 2, 64, sequences=SEQUENCES, tail=70, sinks=True),
    "packed-lse": PackedAttention(2, 2, 128, sequences=SEQUENCES, tail=5, return_lse=True),
    "packed-slopes": PackedAttention(4, 4, 128, sequences=SEQUENCES, slopes=0.5, causal=True),
    "packed-general": PackedAttention(4, 1, 12, sequences=SEQUENCES, tail=3, **EXTRAS),
    "packed-invariant": PackedAttention(4, 2, 64, sequences=SEQUENCES, tail=3, invariant=True),
    "split-sinks": CachedAttention(2, 8, 2, 1, 5000, 64, lengths=(4999, 0), sinks=True),
    "split-slopes": CachedAttention(2, 8, 1, 5, 5000, 128, lengths=(4000, 90), slopes=0.02),
    "split-lse": CachedAttention(1, 4, 4, 1, 9000, 32, lengths=(8191,), return_lse=True),
    "split-general": CachedAttention(2, 4, 1, 2, 3000, 20, lengths=(2990, 9), **EXTRAS),
    "split-empty": CachedAttention(
        2,
        4,
        2,
        1,
        3000,
        64,
        lengths=(2990, 2000),
        mask=(2, 1, 1, 3000),
        padding=((0, 0, 3000),),
        sinks=[-math.inf, 2.0],
        return_lse=True,
    ),
    "chunk-extras": CachedAttention(2, 4, 2, 150, 400, 64, lengths=(0, 217), **EXTRAS),
    "long-slopes": Attention(1, 4, 1, 130, 5000, 64, slopes=0.8, causal=True),
    "long-invariant": Attention(1, 1, 1, 3, 60000, 16, scale=0.01, invariant=True, return_lse=True),
    "far-slopes": Attention(
        1, 4, 2, 130, 900, 64, mask=(1, 900), padding=((0, 200, 900),), **EXTRAS
    ),
    "float64-sinks": Attention(2, 8, 2, 40, 70, 32, sinks=True, sinks_dtype=torch.float64),
    "negative-scale-extras": Attention(1, 6, 2, 140, 140, 64, scale=-0.1, **EXTRAS),
    "zero-scale-extras": Attention(1, 6, 2, 140, 140, 64, scale=0.0, **EXTRAS),
    "tiny-scale-extras": Attention(1, 6, 2, 140, 140, 64, scale=1e-5, **EXTRAS),
}


def masked(pattern, *shape, over=(1, 1), kind=Attention, **options):
    return kind(*shape, mask=(*over, *shape[3:5]), pattern=pattern, **options)


MASKS = {
    "documents": masked(documents, 2, 2, 2, 512, 512, 64, over=(2, 1)),
    "documents-128": masked(documents, 2, 2, 1, 400, 400, 128, over=(2, 1), causal=True),
    "documents-odd": masked(documents, 2, 2, 1, 331, 459, 64, over=(2, 1)),
    "window": masked(window, 2, 2, 2, 448, 448, 128),
    "window-256": masked(window, 1, 2, 1, 300, 385, 256),
    "window-192-128": masked(window, 1, 2, 2, 300, 320, 192, 128),
    "blocks": masked(blocks, 1, 2, 2, 384, 640, 64, over=(1, 2)),
    "blocks-in-a-band": masked(blocks, 1, 2, 2, 400, 528, 128, window=(200, 40)),
    "blocks-of-shared-heads": masked(blocks, 2, 6, 2, 200, 330, 64, over=(2, 6)),
    "small-blocks": masked(partial(blocks, size=24, share=0.1), 2, 2, 1, 257, 383, 40),
    "corners": masked(corners, 2, 2, 1, 320, 512, 64, over=(2, 2)),
    "corners-odd": masked(corners, 1, 3, 3, 257, 321, 128, over=(1, 3)),
    "random": masked(None, 2, 2, 2, 256, 384, 128, over=(2, 2)),
    "random-odd": masked(None, 2, 2, 1, 193, 259, 64, over=(2, 1)),
    "holes": masked(holes, 2, 2, 1, 400, 400, 64, over=(2, 1), return_lse=True),
    "holes-extras": masked(holes, 1, 4, 2, 300, 272, 128, softcap=8.0, **EXTRAS),
    "all-visible": masked(partial(blocks, share=1), 1, 2, 2, 200, 270, 64),
    "all-hidden": masked(partial(blocks, share=0), 1, 2, 2, 200, 270, 64, return_lse=True),
    "int64": masked(corners, 1, 2, 2, 200, 272, 64, mask_dtype=torch.int64),
    "per-query": Attention(2, 2, 1, 200, 272, 64, mask=(2, 1, 200, 1)),
    "per-head-and-key": Attention(2, 4, 2, 200, 272, 64, mask=(4, 1, 272), pattern=blocks),
    "bias": masked(blocks, 2, 2, 1, 200, 400, 64, bias=(2, 200, 400)),
    "chunk": masked(corners, 2, 4, 2, 150, 640, 64, kind=CachedAttention, lengths=(490, 37)),
    "decode": masked(blocks, 2, 4, 2, 3, 900, 64, kind=CachedAttention, lengths=(897, 300)),
    "general": masked(corners, 1, 2, 1, 150, 300, 20),
    "invariant": masked(corners, 2, 2, 1, 200, 330, 64, over=(2, 2), invariant=True),
    "long-keys": masked(partial(blocks, share=0.1), 1, 1, 1, 130, 8500, 64),
    "long-queries": masked(partial(blocks, share=0.2), 1, 1, 1, 8300, 130, 64),
}
MASKS = {f"mask-{name}": problem for name, problem in MASKS.items()}

FLOAT32 = {"bias_dtype": torch.float32}
BIASES = {
    "full": Attention(2, 2, 2, 256, 384, 64, bias=(2, 2, 256, 384)),
    "full-128": Attention(2, 4, 2, 200, 328, 128, bias=(2, 4, 200, 328), causal=True),
    "full-256": Attention(1, 2, 2, 150, 200, 256, bias=(2, 150, 200)),
    "float32": Attention(2, 2, 1, 200, 332, 64, bias=(2, 2, 200, 332), **FLOAT32),
    "float32-128": Attention(2, 2, 2, 260, 260, 128, bias=(260, 260), causal=True, **FLOAT32),
    "float32-192-128": Attention(1, 2, 2, 150, 200, 192, 128, bias=(150, 200), **FLOAT32),
    "float16": Attention(1, 2, 2, 150, 200, 64, bias=(150, 200), bias_dtype=torch.float16),
    "per-entry": Attention(2, 3, 1, 140, 264, 64, bias=(2, 1, 140, 264), window=(100, 20)),
    "per-head": Attention(3, 2, 2, 140, 264, 128, bias=(2, 140, 264), softcap=6.0),
    "per-key": Attention(2, 2, 2, 140, 264, 64, bias=(2, 2, 1, 264)),
    "per-query": Attention(2, 2, 2, 140, 264, 64, bias=(2, 2, 140, 1), return_lse=True),
    "per-query-sinks": Attention(2, 4, 2, 140, 264, 64, bias=(140, 1), sinks=True),
    "per-query-extras": Attention(2, 4, 2, 140, 100, 64, bias=(4, 140, 1), causal=True, **EXTRAS),
    "unaligned": Attention(2, 2, 1, 131, 259, 64, bias=(2, 2, 131, 259)),
    "unaligned-float32": Attention(1, 2, 2, 131, 259, 128, bias=(131, 259), **FLOAT32),
    "padded": Attention(2, 2, 2, 200, 264, 64, bias=(2, 200, 264), mask=(2, 1, 1, 264)),
    "chunk": CachedAttention(2, 2, 1, 150, 400, 128, lengths=(3, 250), bias=(2, 2, 150, 400)),
}
BIASES = {f"bias-{name}": problem for name, problem in BIASES.items()}

MIXED = ((300, 1), (0, 150), (77, 0), (63, 2), (130, 17), (16, 16), (255, 1), (100, 70))
HEAD_SIZES = ((256, 256), (192, 192), (192, 128), (160, 96), (128, 64), (64, 128), (128, 256))
SIZES = {}
for sizes in HEAD_SIZES:
    name = "size-{}-{}".format(*sizes)
    SIZES[name] = Attention(1, 2, 1, 400, 400, *sizes, causal=True)
    SIZES[f"{name}-padded"] = Attention(2, 1, 1, 260, 330, *sizes, mask=(2, 1, 1, 330))
    SIZES[f"{name}-packed"] = PackedAttention(2, 2, *sizes, sequences=(270, 1, (70, 140)), tail=9)

PAGED = {}
for page_size in (16, 32, 64, 128, 256):
    paged = partial(PagedAttention, page_size=page_size, shared=1)
    PAGED[f"mixed-{page_size}"] = paged(4, 2, 64, sequences=MIXED, tail=3)
    PAGED[f"decode-{page_size}"] = paged(4, 2, 128, sequences=ragged(6, 900))
    PAGED[f"window-{page_size}"] = paged(
        2, 2, 128, sequences=((700, 140), (511, 1), (90, 3)), window=(100, None)
    )
for sizes in (*HEAD_SIZES, (8, 8), (80, 80), (20, 20), (320, 320)):
    PAGED["size-{}-{}".format(*sizes)] = PagedAttention(2, 1, *sizes, sequences=MIXED, page_size=32)
PAGED |= {
    "one-prompt": PagedAttention(4, 2, 128, sequences=[(0, 300)]),
    "one-chunk": PagedAttention(4, 2, 64, sequences=[(201, 17)], tail=130),
    "one-token": PagedAttention(8, 1, 128, sequences=[(5000, 1)], page_size=64),
    "first-token": PagedAttention(2, 2, 64, sequences=[(0, 1)]),
    "few-tokens": PagedAttention(6, 2, 64, sequences=[(500, 9), (15, 2), (0, 5)]),
    "no-tokens": PagedAttention(2, 2, 64, sequences=[(40, 0), (0, 0)], tail=2, return_lse=True),
    "idle": PagedAttention(4, 4, 64, sequences=ragged(40, 300, (1, 0, 1)), tail=5),
    "one-busy": PagedAttention(4, 1, 64, sequences=[*ragged(45, 99, (0, 0, 0, 0, 1)), (70, 35)]),
    "each-count": PagedAttention(6, 2, 64, sequences=ragged(18, 400, range(18))),
    "many-heads": PagedAttention(71, 1, 64, sequences=[(255, 2), (30, 1), (9, 20)]),
    "many": PagedAttention(2, 1, 16, sequences=ragged(1100, 70)),
    "many-mixed": PagedAttention(2, 1, 16, sequences=ragged(1030, 50, (1, 0, 1, 3, 0, 0, 20))),
    "long": PagedAttention(8, 2, 64, sequences=[(5, 1), (20000, 1), (0, 1), (3000, 1)]),
    "long-mixed": PagedAttention(4, 1, 128, sequences=[(9000, 1), (900, 40), (4000, 4)], **EXTRAS),
    "long-general": PagedAttention(4, 1, 20, sequences=[(5000, 1), (40, 1)], **EXTRAS),
    "long-window": PagedAttention(4, 2, 64, sequences=ragged(9, 9000), window=(1000, None)),
    "own-token-only": PagedAttention(2, 2, 64, sequences=MIXED, window=(0, None)),
    "int64": PagedAttention(4, 2, 64, sequences=MIXED, index_dtype=torch.int64),
    "sinks": PagedAttention(4, 2, 64, sequences=MIXED, tail=2, sinks=True, return_lse=True),
    "slopes": PagedAttention(4, 2, 128, sequences=MIXED, slopes=0.5),
    "softcap": PagedAttention(4, 2, 128, sequences=MIXED, softcap=5.0, page_size=64),
    "decode-extras": PagedAttention(4, 2, 64, sequences=ragged(5, 700, (1, 0)), tail=2, **EXTRAS),
    "invariant": PagedAttention(4, 2, 64, sequences=MIXED, tail=2, invariant=True, **EXTRAS),
}
PAGED = {f"paged-{name}": problem for name, problem in PAGED.items()}

VARIANTS = SCORES | MASKS | BIASES | SIZES | PAGED
DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}


def on_each_device(names):
    """Parametrises `name`, `dtype` and `device`.

    Each type has its own CUDA kernels. The CPU's all compute in float32, so there the names take
    turns with the types.
    """
    cases = []
    for index, name in enumerate(names):
        for turn, (label, dtype) in enumerate(DTYPES.items()):
            gpu = pytest.mark.gpu
            cases.append(pytest.param(name, dtype, "cuda", id=f"{label}-cuda-{name}", marks=gpu))
            if turn == (0, 1, 0, 2, 0)[index % 5]:
                cases.append(pytest.param(name, dtype, "cpu", id=f"{label}-cpu-{name}"))
    return pytest.mark.parametrize(("name", "dtype", "device"), cases)
