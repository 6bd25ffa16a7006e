from onnx_ops.cli.program import main

raise SystemExit(main(name="python -m onnx_ops"))
