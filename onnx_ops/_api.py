"""The public names of `onnx_ops`, which imports this module when one is first used."""

from onnx_ops.artifact.tokenizer import load_tokenizer
from onnx_ops.fusion import fuse
from onnx_ops.generation.generator import Generator, Result, Token
from onnx_ops.ops.functions import inline
from onnx_ops.runtime.native import kernel_launches, library_path
from onnx_ops.runtime.sessions import session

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
