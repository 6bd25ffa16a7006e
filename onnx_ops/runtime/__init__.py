"""The native library, devices and ONNX Runtime sessions."""

from onnx_ops import _import_paths

_import_paths.serve(__name__, "onnx_ops.runtime.devices", "onnx_ops.runtime.sessions")
