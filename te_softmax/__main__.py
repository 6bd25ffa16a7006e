from te_softmax.cli import main

raise SystemExit(main())
