"""The mask that transformers gets from us: eager attention's, stored only if someone reads it.

A model hands its mask to our attention, to attention code of its own, or to both, and nothing says
which. So the mask has the shape and the values of eager's, which all such code expects, and carries
the few facts that our kernels need in its place.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import masking_utils

from te_softmax._runtime import private


class Rule(NamedTuple):
    """Which keys a query sees. `allowed` is boolean, and broadcasts to the scores."""

    allowed: Tensor | None
    causal: bool

    def additive(self, shape: tuple[int, ...], dtype: torch.dtype, device: Any) -> Tensor:
        queries, keys = shape[-2:]
        seen = torch.ones(queries, keys, dtype=torch.bool, device=device)
        if self.causal:
            positions = torch.arange(queries, device=device) + (keys - queries)
            seen = torch.arange(keys, device=device) <= positions[:, None]
        if self.allowed is not None:
            seen = seen & self.allowed
        zero = torch.zeros((), dtype=dtype, device=device)
        return torch.where(seen.expand(shape), zero, torch.finfo(dtype).min)


class _LazyMask(Tensor):
    """Has no memory until an operator reads it. From then on it is its values and has no rule."""

    te_softmax_rule: Rule | None
    stored: Tensor
    __torch_function__ = private.no_torch_function

    @staticmethod
    def of(rule: Rule, shape: tuple[int, ...], dtype: torch.dtype, device: Any) -> "_LazyMask":
        mask = private.make_wrapper_subclass(_LazyMask, shape, dtype=dtype, device=device)
        mask.te_softmax_rule = rule
        return mask

    def filled(self) -> Tensor:
        if (rule := self.te_softmax_rule) is not None:
            self.stored = rule.additive(self.shape, self.dtype, self.device)
            self.te_softmax_rule = None  # the reader may write to it
        return self.stored

    def tolist(self) -> Any:
        return self.filled().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        return self.filled().numpy(force=force)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, operator: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        mask, kwargs = args[0], kwargs or {}
        # Checkpointing detaches a layer's arguments, and a model split over devices moves them.
        if (
            operator.name() in ("aten::detach", "aten::_to_copy")
            and (rule := mask.te_softmax_rule) is not None
            and kwargs.get("dtype", mask.dtype) == mask.dtype
        ):
            device = kwargs.get("device", mask.device)
            moved = private.tree_map_only(Tensor, lambda t: t.to(device), rule)
            return cls.of(moved, mask.shape, mask.dtype, device)
        args, kwargs = private.tree_map_only(cls, cls.filled, (args, kwargs))
        return operator(*args, **kwargs)


def make_mask(
    *,
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | Tensor = 0,
    kv_offset: int = 0,
    mask_function: Callable[..., Any] = masking_utils.causal_mask_function,
    attention_mask: Tensor | None = None,
    allow_is_causal_skip: bool = True,
    allow_is_bidirectional_skip: bool = False,
    dtype: torch.dtype = torch.float32,
    device: torch.device | str = "cpu",
    **rest: Any,
) -> Tensor:
    """Never None, which would leave causality to a flag that some attention modules get wrong.

    Padding, with or without plain causality, takes one element a key. Anything else (packed
    sequences, sliding windows, static caches) takes one a score.
    """
    causal = (
        mask_function is masking_utils.causal_mask_function
        and allow_is_causal_skip
        and not isinstance(q_offset, Tensor)
        and bool(q_offset + q_length == kv_offset + kv_length)
    )
    if causal or (
        mask_function is masking_utils.bidirectional_mask_function and allow_is_bidirectional_skip
    ):
        allowed = masking_utils.prepare_padding_mask(attention_mask, kv_length, kv_offset)
        if allowed is not None:
            allowed = allowed[:, kv_offset : kv_offset + kv_length][:, None, None, :]
        shape = (batch_size, 1, q_length, kv_length)
    else:
        allowed = masking_utils.sdpa_mask(
            batch_size=batch_size,
            q_length=q_length,
            kv_length=kv_length,
            q_offset=q_offset,
            kv_offset=kv_offset,
            mask_function=mask_function,
            attention_mask=attention_mask,
            allow_is_causal_skip=False,
            allow_is_bidirectional_skip=False,
            device=device,
            **rest,
        )
        shape = allowed.shape
    rule = Rule(allowed, causal)
    if private.HAS_LAZY_TENSORS and not (torch.compiler.is_compiling() or private.is_tracing()):
        return _LazyMask.of(rule, shape, dtype, device)
    # A compiler or an exporter drops the values itself if nothing reads them.
    mask = rule.additive(shape, dtype, device)
    mask.te_softmax_rule = rule  # type: ignore[attr-defined]
    return mask


def rule_of(mask: Tensor | None) -> Rule | None:
    """None unless the mask is `make_mask`'s, as it was made."""
    rule = getattr(mask, "te_softmax_rule", None)
    if mask is None or rule is None or torch.compiler.is_dynamo_compiling():
        return rule  # torch.compile cannot branch on a tensor's version
    is_unversioned = isinstance(mask, _LazyMask) or mask.is_inference()
    return rule if is_unversioned or not private.may_have_changed(mask) else None


def plain(mask: Tensor) -> Tensor:
    """The mask as a tensor with memory, which a kernel can read."""
    return mask.filled() if isinstance(mask, _LazyMask) else mask
