"""Attention's forward and backward passes together, beside PyTorch's. In microseconds."""

import functools
import itertools
import random
from collections.abc import Callable, Mapping, Sequence
from typing import Any, cast

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend
from torch.nn.attention.varlen import varlen_attn

import te_softmax
from harness.checks import assert_agree, assert_close, checked_us
from harness.report import Report
from harness.tensors import HALVES, normal
from harness.timing import Forward, device_us
from ops.attention import RATIOS
from ops.shapes import MORE_PREFILL, PREFILL
from peers.pytorch import flash_and_cudnn, sdpa

Step = Callable[[], Sequence[Tensor]]
HEADS, SIZE, LONGEST = 16, 64, 512
TAKE_A_MASK = {
    "cudnn": SDPBackend.CUDNN_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
    "math": SDPBackend.MATH,
}


def steps(
    forwards: Mapping[str, Forward], inputs: Sequence[Tensor], check: bool = True
) -> dict[str, Step]:
    grad = torch.randn_like(inputs[0])

    def step(forward: Forward) -> Sequence[Tensor]:
        return torch.autograd.grad(forward(), inputs, grad)

    calls: dict[str, Step] = {name: functools.partial(step, f) for name, f in forwards.items()}
    if check:
        wanted = next(iter(calls.values()))()
        for name, call in calls.items():
            for actual, gradient in zip(call(), wanted, strict=True):
                assert_close(name, actual, gradient)
    return calls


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
    return device_us(steps(forwards, (q, k, v), check=dropout_p == 0))


def with_a_matrix(kind: str, size: int, backward: bool) -> dict[str, float]:
    """A mask for each sequence or a bias for each head, with an element for every score."""
    q, k, v = (normal(32, HEADS, LONGEST, size).requires_grad_(backward) for _ in "qkv")
    mask = normal(32, 1, LONGEST, LONGEST) > 0 if kind == "mask" else None
    bias = normal(1, HEADS, LONGEST, LONGEST) if kind == "bias" else None
    forwards: dict[str, Forward] = {"ours": lambda: te_softmax.attention(q, k, v, mask, bias=bias)}
    for name in ("cudnn", "efficient"):
        matrix = bias if mask is None else mask
        forwards[name] = functools.partial(sdpa, TAKE_A_MASK[name], q, k, v, attn_mask=matrix)
    return device_us(steps(forwards, (q, k, v))) if backward else checked_us(forwards)


def ragged(lengths: Sequence[int], backward: bool) -> dict[str, float]:
    """The padded contestants get one batch and one boolean mask. SDPA's flash takes no mask."""
    q, k, v = (normal(len(lengths), HEADS, LONGEST, SIZE).requires_grad_(backward) for _ in "qkv")
    real = (torch.arange(LONGEST) < torch.tensor(lengths)[:, None]).cuda()
    mask = real[:, None, None, :]
    padded: dict[str, Forward] = {"ours-padded": lambda: te_softmax.attention(q, k, v, mask)}
    for name, backend in TAKE_A_MASK.items():
        padded[name] = functools.partial(sdpa, backend, q, k, v, attn_mask=mask)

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
        return device_us(padded | packed)
    return device_us(steps(padded, (q, k, v)) | steps(packed, tokens))


def peak_megabytes(length: int) -> float:
    """Inputs and gradients included."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    q, k, v = (normal(2, HEADS, length, SIZE).requires_grad_() for _ in "qkv")
    te_softmax.attention(q, k, v, causal=True, dropout_p=0.1).backward(torch.randn_like(q))
    return (torch.cuda.max_memory_allocated() - before) / 1e6


def main() -> None:
    report = Report(__doc__, torch.cuda.get_device_name())
    for name, dtype in HALVES.items():
        for group, shapes in (("training", PREFILL), ("more training", MORE_PREFILL)):
            report.compare(
                {f"{group} {name} {shape}": dense(shape, dtype) for shape in shapes}, RATIOS
            )
    report.compare(
        {f"dropout fp16 {shape}": dense(shape, torch.float16, 0.1) for shape in PREFILL}, RATIOS
    )

    for kind, size, backward in itertools.product(("mask", "bias"), (64, 128), (True, False)):
        case = f"full {kind}, size {size}{'' if backward else ' forward'}"
        report.add(case, with_a_matrix(kind, size, backward))

    for seed, backward in itertools.product(range(3), (True, False)):
        draw = random.Random(seed)
        lengths = [draw.randint(32, LONGEST) for _ in range(32)]
        times = ragged(lengths, backward)
        report.add(f"ragged {sum(lengths)}{'' if backward else ' forward'}", times)
        fastest = min(times[name] for name in TAKE_A_MASK)
        for name in ("ours-padded", "ours-packed"):
            print(f"  {name} over the fastest SDPA: {fastest / times[name]:.2f}")
    for count in (1, 2, 3):
        report.add(f"{count} of {LONGEST}", ragged([LONGEST] * count, backward=True))

    short, long = peak_megabytes(2048), peak_megabytes(16384)
    print(
        f"peak memory: {short:.1f} MB at length 2048, {long:.1f} MB at 16384: {long / short:.2f}x"
    )


if __name__ == "__main__":
    main()
