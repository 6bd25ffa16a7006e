"""Runs a command: parses its arguments, prints its answer, and turns errors into one line."""

import argparse
import contextlib
import io
import json
import os
import signal
import sys
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence

from onnx_ops import __version__
from onnx_ops.cli import embed, export, fuse, generate, info, inline, tune, verify
from onnx_ops.cli.common import Answer
from onnx_ops.cli.terminal import escaping, progress

COMMANDS = (export, generate, embed, verify, fuse, inline, tune, info)


def main(argv: Sequence[str] | None = None, name: str = "te-softmax") -> int:
    program = Program(name)
    for module in COMMANDS:
        command = module.__name__.rpartition(".")[2]
        module.add_arguments(program.add(command, module.__doc__ or "", module.run))
    return program.run(argv)


class Program:
    def __init__(self, name: str) -> None:
        self._parser = argparse.ArgumentParser(
            prog=name, description="Fused softmax and attention that ship in ONNX."
        )
        self._parser.add_argument("--version", action="version", version=__version__)
        self._commands = self._parser.add_subparsers(required=True, metavar="COMMAND")

    def add(
        self, name: str, summary: str, command: Callable[[argparse.Namespace], Answer]
    ) -> argparse.ArgumentParser:
        parser = self._commands.add_parser(name, help=summary, description=summary)
        parser.add_argument("--json", action="store_true", help="print one JSON object")
        parser.set_defaults(command=command)
        return parser

    def run(self, argv: Sequence[str] | None) -> int:
        args = self._parser.parse_args(argv)
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="backslashreplace")  # a model may say anything
        try:
            answer = self._answer(args)
            if args.json:
                print(json.dumps(answer, allow_nan=False))
            sys.stdout.flush()
        except KeyboardInterrupt:
            return 130
        except OSError as error:
            if not isinstance(error, BrokenPipeError) and os.environ.get("TE_SOFTMAX_TRACEBACK"):
                raise
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            if isinstance(error, BrokenPipeError):
                return 141
            progress(f"{self._parser.prog}: error: cannot write the output: {error.strerror}")
            return 1
        return int(not answer["ok"])

    def _answer(self, args: argparse.Namespace) -> Answer:
        try:
            # Under --json, what libraries print must not mix with the answer.
            with (
                _unwinding(),
                contextlib.redirect_stdout(escaping(sys.stderr if args.json else sys.stdout)),
                warnings.catch_warnings(),
            ):
                warnings.showwarning = lambda message, *_, **__: progress(f"warning: {message}")
                return {"ok": True} | args.command(args)
        except Exception as error:
            if isinstance(error, BrokenPipeError) or os.environ.get("TE_SOFTMAX_TRACEBACK"):
                raise
            message = _message(error)
        progress(f"{self._parser.prog}: error: {message}")
        return {"ok": False, "error": message}


def _message(error: Exception) -> str:
    if isinstance(error, OSError) and error.filename and error.strerror:
        return f"{error.filename}: {error.strerror}"
    is_explained = isinstance(error, OSError | ValueError | RuntimeError | ArithmeticError)
    if is_explained or type(error).__module__.startswith("onnxruntime"):
        return str(error).strip()
    return f"{type(error).__name__}: {error}. Set TE_SOFTMAX_TRACEBACK=1 to see where"


@contextlib.contextmanager
def _unwinding() -> Iterator[None]:
    """Lets a command clean up after `kill` or a closed terminal, as it does after Ctrl-C."""
    is_main = threading.current_thread() is threading.main_thread()
    with contextlib.ExitStack() as afterwards:
        for number in (signal.SIGTERM, signal.SIGHUP):
            if is_main and signal.getsignal(number) == signal.SIG_DFL:
                afterwards.callback(signal.signal, number, signal.SIG_DFL)
                signal.signal(number, lambda number, _: sys.exit(128 + number))
        yield
