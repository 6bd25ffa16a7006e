"""What `fuse` reports."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Outcome:
    """One Attention or Softmax node of the original file. `reason` is None if it was fused."""

    node: str
    op_type: str
    reason: str | None

    @property
    def fused(self) -> bool:
        return self.reason is None

    def __str__(self) -> str:
        verdict = "fused" if self.fused else f"left alone: {self.reason}"
        return f"{self.op_type} {self.node}: {verdict}"
