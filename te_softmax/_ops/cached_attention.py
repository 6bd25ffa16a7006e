"""Attention with a cache, contiguous or in pages, as torch operators."""

from typing import Any

import torch
from torch import Tensor

from onnx_ops.ops import schema
from onnx_ops.ops.table import (
    CACHED_ATTENTION,
    PAGED_ATTENTION,
    QUANTISED_PAGED_ATTENTION,
    WITH_LSE,
)
from te_softmax._ops.attention import empty_like_rows, empty_lse, fields
from te_softmax._runtime import abi, private, structs
from te_softmax._runtime.eager import plain_learners
from te_softmax._runtime.registry import NAMESPACE, Call, added_since, defaults_of, define, library

# Saved programs use these schemas as they are. A new argument comes from the table.
_CACHED = (
    "Tensor q, Tensor k, Tensor v, Tensor{} k_cache, Tensor{} v_cache, Tensor lengths, "
    "Tensor? mask, Tensor? bias, float? scale, int left, float softcap"
)
_PAGED = (
    "Tensor q, Tensor k, Tensor v, Tensor{} k_pages, Tensor{} v_pages, Tensor page_table, "
    "Tensor lengths, Tensor cu_seqlens, float? scale, int left, float softcap"
)
_QUANTISED = _PAGED.replace("cu_seqlens, ", "cu_seqlens, Tensor{} k_scales, Tensor{} v_scales, ")


def write_back(cache: Tensor, present: Tensor) -> None:
    """During an export."""
    if private.is_tracing():
        # TorchScript cannot write to a graph input, so the tensor stands for its new value.
        private.set_value_trace(cache, private.get_value_trace(present))
    else:
        cache.copy_(present)


class Family:
    """Three torch operators for one of the table's.

    `kernel` writes the caches in place. The exporters see `functional`, since ONNX has no such
    writes. Programs call the one named `name`, which becomes either, so that a program captured by
    `torch.export` can still go to ONNX.
    """

    def __init__(
        self, name: str, declared: schema.Operator, released: str, layout: structs.Layout
    ) -> None:
        self.declared, self.caches, self.layout = declared, declared.caches, layout
        self.has_lse = "lse" in declared.outputs
        self.defaults = layout.blank | defaults_of(declared, scale=None, window_right=0)
        arguments = released + added_since(released, declared)
        results = "(Tensor, Tensor)" if self.has_lse else "Tensor"
        in_place = f"({arguments.format('(a!)', '(b!)', '(c!)', '(d!)')}) -> {results}"
        copying = (
            f"({arguments.replace('{}', '')}) -> ({', '.join('Tensor' for _ in declared.outputs)})"
        )
        self.kernel = define(f"{name}_kernel{in_place}", self.defaults)(self._write)
        self.functional = define(f"{name}_functional{copying}", self.defaults)(self._copy)
        library.define(name + in_place, tags=(torch.Tag.pt2_compliant_tag,))
        library.impl(name, self._choose, "CompositeImplicitAutograd")
        self._overload = getattr(getattr(torch.ops, NAMESPACE), name).default

    def run(self, call: Call) -> Any:
        if plain_learners(self.kernel, call) == 0:
            return self._write(call, True)
        return self._overload(*self.kernel.positional(call))

    def exported(self, call: Call) -> Any:
        out, *others = self.functional(call)
        for name, present in zip(self.caches, others, strict=False):
            write_back(call[name], present)
        return (out, others[-1]) if self.has_lse else out

    def _write(self, call: Call, run: bool) -> Any:
        q = call["q"]
        out, lse = empty_like_rows(q, call["v"]), empty_lse(q) if self.has_lse else None
        abi.launch("ts_attention", self.layout, fields(call, out, lse), run)
        if run:
            torch.autograd.graph.increment_version([call[name] for name in self.caches])
        return out if lse is None else (out, lse)

    def _copy(self, call: Call, run: bool) -> tuple[Tensor, ...]:
        """The output, the new caches, and any lse."""
        copies = {n: call[n].clone(memory_format=torch.contiguous_format) for n in self.caches}
        result = self._write(call | copies, run)
        out, *lse = result if self.has_lse else (result,)
        return out, *copies.values(), *lse

    def _choose(self, *arguments: Any) -> Any:
        if torch.onnx.is_in_onnx_export():
            return self.exported(self.kernel.named(arguments))
        return self.kernel.overload(*arguments)


def _without_and_with_lse(
    name: str, declared: schema.Operator, released: str, layout: structs.Layout
) -> tuple[Family, Family]:
    return (
        Family(name, declared, released, layout),
        Family(f"{name}_with_lse", WITH_LSE[declared], released, layout),
    )


CACHED = _without_and_with_lse("cached_attention", CACHED_ATTENTION, _CACHED, structs.ATTENTION)
PAGED = _without_and_with_lse("paged_attention", PAGED_ATTENTION, _PAGED, structs.PAGED_ATTENTION)
QUANTISED = _without_and_with_lse(
    "quantised_paged_attention", QUANTISED_PAGED_ATTENTION, _QUANTISED, structs.PAGED_ATTENTION
)
BY_FUNCTIONAL = {family.functional: family for family in CACHED + PAGED + QUANTISED}


class InferenceOnly(torch.autograd.Function):
    """Makes a backward pass through a cache an error rather than a missing gradient."""

    @staticmethod
    def forward(ctx: Any, out: Tensor, *inputs: Tensor | None) -> Tensor:
        ctx.mark_dirty(out)
        return out

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> None:
        raise RuntimeError(
            "cached_attention and paged_attention are for inference only; train with "
            "te_softmax.attention or packed_attention"
        )
