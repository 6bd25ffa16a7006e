"""The `te-softmax` command, one module for each of its commands."""

from onnx_ops import _import_paths

_import_paths.serve(__name__, "onnx_ops.cli.program")
