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
from te_softmax.huggingface.mask_functions import Meaning, meaning_of

_UNBOUNDED = (None, None)


class Rule(NamedTuple):
    """Which keys a query sees: those that every part allows.

    Attributes:
        allowed: boolean, and broadcasts to the scores.
        window, align: as `attention` takes them. A causal mask has 0 on the right.
        sequences: `[batch, tokens]`. Tokens see each other only if their numbers are equal.
        offsets: where those sequences start in the flattened batch, if that could be found.
    """

    allowed: Tensor | None = None
    window: tuple[int | None, int | None] = _UNBOUNDED
    align: str = "bottom_right"
    sequences: Tensor | None = None
    offsets: Tensor | None = None

    def additive(self, shape: tuple[int, ...], dtype: torch.dtype, device: Any) -> Tensor:
        (queries, keys), (left, right) = shape[-2:], self.window
        seen = torch.ones(queries, keys, dtype=torch.bool, device=device)
        positions = torch.arange(queries, device=device)[:, None]
        if self.align == "bottom_right":
            positions = positions + (keys - queries)
        if left is not None:
            seen = seen & (torch.arange(keys, device=device) >= positions - left)
        if right is not None:
            seen = seen & (torch.arange(keys, device=device) <= positions + right)
        if self.sequences is not None:
            seen = seen & same_sequence(self.sequences, self.sequences)
        if self.allowed is not None:
            seen = seen & self.allowed
        zero = torch.zeros((), dtype=dtype, device=device)
        return torch.where(seen.expand(shape), zero, torch.finfo(dtype).min)


def same_sequence(queries: Tensor, keys: Tensor) -> Tensor:
    return queries[:, None, :, None] == keys[:, None, None, :]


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


def _offsets_of(sequences: Tensor) -> Tensor | None:
    """Their count has to reach the host, which would break a compiled graph or a CUDA graph."""
    # Under torch.compile, torch 2.11 says that it is exporting.
    is_exporting = torch.compiler.is_exporting() and not torch.compiler.is_dynamo_compiling()
    if masking_utils.is_tracing(sequences) and not (is_exporting or private.is_tracing()):
        return None
    changes = sequences[:, 1:] != sequences[:, :-1]
    is_first = torch.cat([torch.ones_like(sequences[:, :1], dtype=torch.bool), changes], 1)
    return torch.cat([is_first.reshape(-1), is_first.new_ones(1)]).nonzero().reshape(-1)


def _placed(meaning: Meaning, queries: int, keys: int, first: int | Tensor) -> Rule | None:
    """The rule for queries that start at key `first`, or None if no window can say it."""
    left, right, sequences = meaning
    if sequences is not None:  # which transformers looks for only where there is no cache
        if queries != keys:
            return None
        return Rule(None, (left, right), sequences=sequences, offsets=_offsets_of(sequences))
    if (left, right) == _UNBOUNDED or (not isinstance(first, Tensor) and first + queries == keys):
        return Rule(None, (left, right))
    # A static cache has empty slots at its end. A graph must not fix how many.
    if masking_utils.is_tracing(first):
        return None
    left = None if left is None else left - int(first)
    right = None if right is None else right + int(first)
    return None if min(left or 0, right or 0) < 0 else Rule(None, (left, right), "top_left")


def make_mask(
    *,
    q_length: int,
    kv_length: int,
    batch_size: int = 1,
    q_offset: int | Tensor = 0,
    kv_offset: int = 0,
    mask_function: Callable[..., Any] = masking_utils.causal_mask_function,
    attention_mask: Tensor | None = None,
    allow_is_causal_skip: bool = True,
    allow_is_bidirectional_skip: bool = False,
    use_vmap: bool = False,
    dtype: torch.dtype = torch.float32,
    device: torch.device | str = "cpu",
    **rest: Any,
) -> Tensor:
    """Never None, which would leave causality to a flag that some attention modules get wrong.

    Causality and windows take no memory, and padding and packed sequences one element a token.
    Anything else takes one a score.
    """
    # transformers sets `use_vmap` when a model adds a function of its own to the mask.
    meaning, rule = None if use_vmap else meaning_of(mask_function), None
    # A static cache's step is one row, which has the same form however full the cache is.
    if meaning is not None and (allow_is_causal_skip or meaning.right != 0 or q_length != 1):
        rule = _placed(meaning, q_length, kv_length, q_offset - kv_offset)
    shape = (batch_size, 1, q_length, kv_length)
    if rule is None:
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
            use_vmap=use_vmap,
            device=device,
            **rest,
        )
        rule, shape = Rule(allowed), allowed.shape
    elif attention_mask is not None:
        real = masking_utils.prepare_padding_mask(attention_mask, kv_length, kv_offset)
        rule = Rule(real[:, kv_offset : kv_offset + kv_length][:, None, None, :], *rule[1:])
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
