"""Starts `te-softmax`. It stands apart since importing `te_softmax` needs torch."""

import importlib.util


def main() -> int:
    try:
        if importlib.util.find_spec("torch") is None:
            from onnx_ops.cli import program

            return program.main(name="te-softmax (without torch)")
        from te_softmax import cli

        return cli.main()
    except KeyboardInterrupt:  # the imports take seconds
        return 130
