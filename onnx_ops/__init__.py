"""Run te-softmax's exported models in ONNX Runtime. This package never imports torch."""

from onnx_ops.functions import inline
from onnx_ops.fusion import fuse
from onnx_ops.generator import Generator, Result, Token
from onnx_ops.native import kernel_launches, library_path
from onnx_ops.runtime import session
from onnx_ops.text import load_tokenizer

__version__ = "0.1.0"
__all__ = [
    "Generator",
    "Result",
    "Token",
    "fuse",
    "inline",
    "kernel_launches",
    "library_path",
    "load_tokenizer",
    "session",
]
