"""Attention's forward and backward passes together, beside PyTorch's. In microseconds."""

import itertools
import random
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend
from torch.nn.attention.varlen import varlen_attn

import te_softmax
from harness import tables
from harness.checks import assert_agree, checked_steps, steps
from harness.tables import Table
from harness.tensors import HALVES, normal
from harness.timing import Forward, device_us
from ops.attention import RATIOS
from ops.shapes import MORE_PREFILL, PREFILL
from peers import flash_4
from peers.pytorch import flash_and_cudnn, sdpa

HEADS, SIZE, LONGEST = 16, 64, 512
TAKE_A_MASK = {
    "cudnn": SDPBackend.CUDNN_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
    "math": SDPBackend.MATH,
}


def dense(
    shape: tuple[int, int, int, int, int, bool], dtype: torch.dtype, dropout_p: float = 0.0
) -> dict[str, float]:
    """With dropout each contestant draws its own, so there is nothing to compare."""
    batch, heads, kv_heads, length, size, causal = shape
    q, k, v = (
        normal(batch, n, length, size, dtype=dtype).requires_grad_()
        for n in (heads, kv_heads, kv_heads)
    )
    forwards = {
        "ours": lambda: te_softmax.attention(q, k, v, causal=causal, dropout_p=dropout_p),
        **flash_and_cudnn(q, k, v, is_causal=causal, dropout_p=dropout_p),
    }
    if dropout_p:
        return device_us(steps(forwards, (q, k, v)))
    return device_us(checked_steps(forwards | flash_4.calls(q, k, v, causal=causal), (q, k, v)))


def ragged(lengths: Sequence[int], backward: bool) -> dict[str, float]:
    """The padded contestants get one batch and one boolean mask. SDPA's flash takes no mask."""
    q, k, v = (normal(len(lengths), HEADS, LONGEST, SIZE).requires_grad_(backward) for _ in "qkv")
    real = (torch.arange(LONGEST) < torch.tensor(lengths)[:, None]).cuda()
    mask = real[:, None, None, :]
    padded: dict[str, Forward] = {"ours-padded": lambda: te_softmax.attention(q, k, v, mask)}
    for name, backend in TAKE_A_MASK.items():
        padded[name] = partial(sdpa, backend, q, k, v, attn_mask=mask)

    tokens = [t.detach().transpose(1, 2)[real].requires_grad_(backward) for t in (q, k, v)]
    offsets = torch.tensor([0, *lengths]).cumsum(0).int().cuda()
    arguments: Sequence[Any] = (*tokens, offsets, offsets, max(lengths), max(lengths))
    packed: dict[str, Forward] = {
        "ours-packed": lambda: te_softmax.packed_attention(*arguments[:4]),
        "varlen": lambda: cast(Tensor, varlen_attn(*arguments)),
    }
    if not backward:
        assert_agree(padded)
        assert_agree(packed)
        times = device_us(padded | packed)
    else:
        times = device_us(checked_steps(padded, (q, k, v)) | checked_steps(packed, tokens))
    return times | {"fastest-sdpa": min(times[name] for name in TAKE_A_MASK)}


def peak_megabytes(length: int) -> float:
    """Inputs and gradients included."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    q, k, v = (normal(2, HEADS, length, SIZE).requires_grad_() for _ in "qkv")
    te_softmax.attention(q, k, v, causal=True, dropout_p=0.1).backward(torch.randn_like(q))
    return (torch.cuda.max_memory_allocated() - before) / 1e6


def all_tables() -> Iterator[Table]:
    for name, dtype in HALVES.items():
        for group, shapes in (("training", PREFILL), ("more training", MORE_PREFILL)):
            yield Table({f"{group} {name} {s}": partial(dense, s, dtype) for s in shapes}, RATIOS)
    rows = {f"dropout fp16 {shape}": partial(dense, shape, torch.float16, 0.1) for shape in PREFILL}
    yield Table(rows, RATIOS)

    ratios = [("ours-padded", "fastest-sdpa"), ("ours-packed", "fastest-sdpa")]
    for seed, backward in itertools.product(range(3), (True, False)):
        draw = random.Random(seed)
        lengths = [draw.randint(32, LONGEST) for _ in range(32)]
        case = f"ragged {sum(lengths)}{'' if backward else ' forward'}"
        yield Table({case: partial(ragged, lengths, backward)}, ratios)
    yield Table({f"{n} of {LONGEST}": partial(ragged, [LONGEST] * n, True) for n in (1, 2, 3)})


def main() -> None:
    flash_4.say_if_missing()
    tables.main(__doc__, list(all_tables()))
    short, long = peak_megabytes(2048), peak_megabytes(16384)
    print(
        f"peak memory: {short:.1f} MB at length 2048, {long:.1f} MB at 16384: {long / short:.2f}x"
    )


if __name__ == "__main__":
    main()
