from onnx_ops.cli import main

raise SystemExit(main())
