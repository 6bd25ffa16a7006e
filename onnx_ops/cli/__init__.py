"""The `te-softmax` command. Each of its commands is a module, listed in `program.COMMANDS`.

The module's docstring is its summary, and `add_arguments` declares the rest of its help. `run`
prints for people unless `args.json` is set, and returns what `--json` prints; with "ok" false, the
exit status is 1. Whatever is slow to import is imported in `run`, so that `--help` is quick.
"""

from onnx_ops import _import_paths

_import_paths.serve(__name__, "onnx_ops.cli.program", "onnx_ops.cli.common")
