"""The public names of `onnx_ops`, which imports this module when one is first used."""

from onnx_ops.artifact.tokenizer import load_tokenizer as load_tokenizer
from onnx_ops.embedding.encoder import Encoder as Encoder
from onnx_ops.fusion import fuse as fuse
from onnx_ops.generation.answers import Result as Result
from onnx_ops.generation.answers import Token as Token
from onnx_ops.generation.generator import Generator as Generator
from onnx_ops.ops.functions import inline as inline
from onnx_ops.runtime.native import kernel_launches as kernel_launches
from onnx_ops.runtime.native import library_path as library_path
from onnx_ops.runtime.sessions import session as session
