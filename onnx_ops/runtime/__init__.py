"""The native library, devices and ONNX Runtime sessions."""
