"""Building, matching, reading and saving ONNX graphs."""
