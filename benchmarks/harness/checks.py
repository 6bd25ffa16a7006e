"""A result is checked before it is timed."""

import functools
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from harness.timing import Forward, device_us

Step = Callable[[], Sequence[Tensor]]


def assert_close(name: str, actual: Tensor, wanted: Tensor, units: int = 2) -> None:
    """Two results that are each rounded a few times differ by about one unit in the last place."""
    error = (actual.float() - wanted.float()).norm() / wanted.float().norm()
    if not error <= units * torch.finfo(wanted.dtype).eps:
        raise AssertionError(f"{name} is wrong: its relative error is {error:.2g}")


def assert_agree(calls: Mapping[str, Forward]) -> None:
    """With the first, which is ours."""
    first = next(iter(calls))
    wanted = calls[first]()
    for name, call in calls.items():
        assert_close(f"{first} or {name}", call(), wanted)


def assert_right(
    name: str,
    out: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    causal: bool,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
) -> None:
    """For a call that has no peer: its first and last head, against plain PyTorch in float32."""
    queries, keys = q.shape[2], k.shape[2]
    positions = torch.arange(keys, dtype=torch.float32, device=q.device)
    distance = positions[keys - queries :, None] - positions
    for end in (0, -1):
        scores = q[end, end].float() @ k[end, end].float().T / q.shape[3] ** 0.5
        if softcap:
            scores = softcap * torch.tanh(scores / softcap)
        if alibi_slopes is not None:
            scores -= alibi_slopes[end] * distance.abs()
        if causal:
            scores.masked_fill_(distance < 0, -torch.inf)
        total = scores.logsumexp(1, keepdim=True)
        if sinks is not None:
            total = total.logaddexp(sinks[end])
        wanted = (scores - total).exp() @ v[end, end].float()
        assert_close(name, out[end, end], wanted.to(out.dtype))


def checked_us(calls: Mapping[str, Forward]) -> dict[str, float]:
    assert_agree(calls)
    return device_us(calls)


def steps(forwards: Mapping[str, Forward], qkv: Sequence[Tensor]) -> dict[str, Step]:
    """Each forward pass with its backward pass. The output's gradient is laid out as q is."""
    grad = torch.randn_like(qkv[0][..., : qkv[2].shape[-1]])

    def step(forward: Forward) -> Sequence[Tensor]:
        return torch.autograd.grad(forward(), qkv, grad)

    return {name: functools.partial(step, forward) for name, forward in forwards.items()}


def checked_steps(forwards: Mapping[str, Forward], qkv: Sequence[Tensor]) -> dict[str, Step]:
    calls, first = steps(forwards, qkv), next(iter(forwards))
    wanted = calls[first]()
    for name, call in calls.items():
        for of, actual, gradient in zip("qkv", call(), wanted, strict=True):
            assert_close(f"{of}'s gradient from {first} or {name}", actual, gradient)
    return calls
