"""The operators of the `te_softmax` ONNX domain. csrc/bindings registers their kernels."""

import itertools

from onnx_ops.ops.attention import ATTENTION, with_lse
from onnx_ops.ops.cached_attention import CACHED_ATTENTION, STACKED_CACHED_ATTENTION
from onnx_ops.ops.lookup import INT8_LOOKUP, LOOKUP
from onnx_ops.ops.norm import NORM
from onnx_ops.ops.packed_attention import PACKED_ATTENTION, STACKED_PACKED_ATTENTION
from onnx_ops.ops.packed_softmax import PACKED_SOFTMAX
from onnx_ops.ops.paged_attention import PAGED_ATTENTION, QUANTISED_PAGED_ATTENTION
from onnx_ops.ops.quantised_linear import LINEARS
from onnx_ops.ops.rotate import ROTARY_CACHED_ATTENTION, ROTATE
from onnx_ops.ops.schema import DOMAIN as DOMAIN
from onnx_ops.ops.schema import Operator
from onnx_ops.ops.softmax import SOFTMAX

VERSION = 1
OLDEST_OPSET = 14
OLDEST_FUSED_OPSET = 15  # function bodies need CastLike

WITH_LSE = {
    operator: with_lse(operator)
    for operator in (
        ATTENTION,
        PACKED_ATTENTION,
        CACHED_ATTENTION,
        PAGED_ATTENTION,
        QUANTISED_PAGED_ATTENTION,
    )
}


def _variants(*operators: Operator) -> dict[str, tuple[Operator, tuple[str, ...]]]:
    """Node type -> (operator, the optional inputs that it has)"""
    return {
        operator.name(given): (operator, given)
        for operator in operators
        for count in range(len(operator.optional) + 1)
        for given in itertools.combinations(operator.optional, count)
    }


VARIANTS = _variants(
    SOFTMAX,
    PACKED_SOFTMAX,
    ATTENTION,
    PACKED_ATTENTION,
    CACHED_ATTENTION,
    STACKED_CACHED_ATTENTION,
    PAGED_ATTENTION,
    QUANTISED_PAGED_ATTENTION,
    *WITH_LSE.values(),
)
# No export has the others. They come from tuning a model for CUDA, and have no CPU kernel.
ALL_VARIANTS = VARIANTS | _variants(
    NORM, *LINEARS, LOOKUP, INT8_LOOKUP, ROTATE, ROTARY_CACHED_ATTENTION, STACKED_PACKED_ATTENTION
)
TUNED_ONLY = frozenset(ALL_VARIANTS.keys() - VARIANTS.keys())
