from onnx_ops.cli.program import main

raise SystemExit(main())
