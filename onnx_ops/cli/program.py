"""The commands that need no torch, and how every command runs. `te_softmax.cli` adds the rest.

A command prints for people unless `args.json` is set, and returns what `--json` prints.
"""

import argparse
import contextlib
import dataclasses
import io
import json
import os
import signal
import sys
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from onnx_ops import __version__, fusion
from onnx_ops.artifact import copies
from onnx_ops.cli import generate as cli_generate
from onnx_ops.cli import info, terminal
from onnx_ops.ops import functions

Answer = dict[str, Any]  # with "ok" false, the exit status is 1


def progress(what: str) -> None:
    print(what, file=terminal.escaping(sys.stderr), flush=True)


def path(text: str) -> Path:
    if not text:
        raise argparse.ArgumentTypeError("the path is empty")
    return Path(os.path.expanduser(text))


class Program:
    def __init__(self, name: str) -> None:
        self._parser = argparse.ArgumentParser(
            prog=name, description="Fused softmax and attention that ship in ONNX."
        )
        self._parser.add_argument("--version", action="version", version=__version__)
        self._commands = self._parser.add_subparsers(required=True, metavar="COMMAND")
        self.add("info", "show versions, the GPU, and what is missing", _info)
        fuse = self.add("fuse", "put our attention into a file that others exported", _fuse)
        fuse.add_argument("source", type=path, metavar="IN", help="an .onnx file")
        fuse.add_argument("target", type=path, metavar="OUT", help="the file to write")
        inline = self.add("inline", "expand functions, for a runtime that lacks them", _inline)
        inline.add_argument(
            "source", type=path, metavar="IN", help="an .onnx file or an exported folder"
        )
        inline.add_argument("target", type=path, metavar="OUT", help="the file or folder to write")

    def add(
        self, name: str, summary: str, command: Callable[[argparse.Namespace], Answer]
    ) -> argparse.ArgumentParser:
        parser = self._commands.add_parser(name, help=summary, description=summary)
        parser.add_argument("--json", action="store_true", help="print one JSON object")
        parser.set_defaults(command=command)
        return parser

    def add_generate(
        self, model_help: str, folder_of: Callable[[argparse.Namespace], Path]
    ) -> argparse.ArgumentParser:
        def generate(args: argparse.Namespace) -> Answer:
            request = cli_generate.read_prompts(args), cli_generate.sampling(args)
            return cli_generate.generate(folder_of(args), *request, args)  # which may download

        parser = self.add("generate", "continue prompts in ONNX Runtime", generate)
        cli_generate.add_arguments(parser, model_help)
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
                contextlib.redirect_stdout(
                    terminal.escaping(sys.stderr if args.json else sys.stdout)
                ),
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
    numbers = [
        number
        for number in (signal.SIGTERM, signal.SIGHUP)
        if is_main and signal.getsignal(number) == signal.SIG_DFL
    ]
    for number in numbers:
        signal.signal(number, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        for number in numbers:
            signal.signal(number, signal.SIG_DFL)


def _info(args: argparse.Namespace) -> Answer:
    if not args.json:
        print(info.report())
    return info.facts()


def _fuse(args: argparse.Namespace) -> Answer:
    progress(f"Fusing {args.source}")
    outcomes = copies.of_file(args.source, args.target, fusion.fuse_in_place)
    if not args.json:
        fused = sum(outcome.fused for outcome in outcomes)
        print(*outcomes, f"Fused {fused} of {len(outcomes)}, and wrote {args.target}", sep="\n")
    nodes = [dataclasses.asdict(outcome) | {"fused": outcome.fused} for outcome in outcomes]
    return {"file": str(args.target), "nodes": nodes}


def _inline(args: argparse.Namespace) -> Answer:
    progress(f"Inlining {args.source}")
    is_folder = args.source.is_dir()
    write = copies.of_folder if is_folder else copies.of_file
    write(args.source, args.target, functions.inline_in_place)
    if not args.json:
        print(f"Wrote {args.target}, with every function expanded")
    return {"folder" if is_folder else "file": str(args.target)}


def main(argv: Sequence[str] | None = None, name: str = "python -m onnx_ops") -> int:
    program = Program(name)
    program.add_generate("an exported folder", lambda args: Path(args.model))
    return program.run(argv)
