"""A result is checked before it is timed."""

from collections.abc import Mapping

import torch

from harness.timing import Forward, device_us


def assert_close(name: str, actual: torch.Tensor, wanted: torch.Tensor, units: int = 2) -> None:
    """Two results that are each rounded a few times differ by about one unit in the last place."""
    error = (actual.float() - wanted.float()).norm() / wanted.float().norm()
    if not error <= units * torch.finfo(wanted.dtype).eps:
        raise AssertionError(f"{name} is wrong: its relative error is {error:.2g}")


def assert_agree(calls: Mapping[str, Forward]) -> None:
    """With the first, which is ours."""
    wanted = next(iter(calls.values()))()
    for name, call in calls.items():
        assert_close(name, call(), wanted)


def checked_us(calls: Mapping[str, Forward]) -> dict[str, float]:
    assert_agree(calls)
    return device_us(calls)
