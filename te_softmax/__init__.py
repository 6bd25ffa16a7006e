"""Fused softmax and attention for PyTorch that export to ONNX."""

from onnx_ops import __version__, _import_paths
from te_softmax.compat import flash_attn, megatron
from te_softmax.compat.engine_functions import (
    ScaledAlignedCausalMaskedSoftmax,
    ScaledMaskedSoftmax,
    ScaledSoftmax,
    ScaledUpperTriangMaskedSoftmax,
    fp32_compute,
    is_in_onnx_export_mode,
    onnx_export,
)
from te_softmax.compat.fmha import FMHA, FMHAFun
from te_softmax.compat.mlperf import (
    FastMaskSoftmax,
    FastMaskSoftmaxDropout,
    FastMaskSoftmaxDropoutFunction,
    FastMaskSoftmaxFunction,
    FastSoftmax,
    FastSoftmaxFunction,
)
from te_softmax.compat.transformer_engine import FusedScaleMaskSoftmax, attention_mask_func
from te_softmax.exporting import export
from te_softmax.exporting.verification import verify
from te_softmax.folders import export_decoder
from te_softmax.functional import (
    attention,
    cached_attention,
    packed_attention,
    packed_softmax,
    paged_attention,
    softmax,
)
from te_softmax.huggingface import export_pretrained, register_transformers, verify_pretrained
from te_softmax.sdpa.function import scaled_dot_product_attention
from te_softmax.sdpa.replacement import replace_sdpa

__all__ = [
    "FMHA",
    "FMHAFun",
    "FastMaskSoftmax",
    "FastMaskSoftmaxDropout",
    "FastMaskSoftmaxDropoutFunction",
    "FastMaskSoftmaxFunction",
    "FastSoftmax",
    "FastSoftmaxFunction",
    "FusedScaleMaskSoftmax",
    "ScaledAlignedCausalMaskedSoftmax",
    "ScaledMaskedSoftmax",
    "ScaledSoftmax",
    "ScaledUpperTriangMaskedSoftmax",
    "__version__",
    "attention",
    "attention_mask_func",
    "cached_attention",
    "export",
    "export_decoder",
    "export_pretrained",
    "flash_attn",
    "fp32_compute",
    "is_in_onnx_export_mode",
    "megatron",
    "onnx_export",
    "packed_attention",
    "packed_softmax",
    "paged_attention",
    "register_transformers",
    "replace_sdpa",
    "scaled_dot_product_attention",
    "softmax",
    "verify",
    "verify_pretrained",
]
_import_paths.serve(__name__)
