"""Passes over a model that holds fused nodes."""

from onnx_ops.passes.attention import absorb_splits, absorb_transposes, expand_weights
from onnx_ops.passes.bfloat16 import square_by_multiplying
from onnx_ops.passes.caches import CACHE_RULE, check_caches_are_returned
from onnx_ops.passes.sizes import tidy

__all__ = [
    "CACHE_RULE",
    "absorb_splits",
    "absorb_transposes",
    "check_caches_are_returned",
    "expand_weights",
    "square_by_multiplying",
    "tidy",
]
