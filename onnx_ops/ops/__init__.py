"""One module an operator: its arguments, its shapes and its lowering to standard ONNX in float32.

A lowering takes its attributes either as values or as references. Given a value that switches a
step off, it leaves the step out; given a reference, it emits a step that is right for any value.
The operators used mean the same from opset 14 on.
"""
