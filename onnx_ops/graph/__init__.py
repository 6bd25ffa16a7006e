"""Building, matching, reading and saving ONNX graphs."""

from onnx_ops import _import_paths

_import_paths.serve(__name__, "onnx_ops.graph.builder")
