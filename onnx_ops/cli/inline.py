"""Expand functions, for a runtime that lacks them."""

import argparse

from onnx_ops.cli.common import Answer, path
from onnx_ops.cli.terminal import progress


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("source", type=path, metavar="IN", help="an .onnx file or an exported folder")
    add("target", type=path, metavar="OUT", help="the file or folder to write")


def run(args: argparse.Namespace) -> Answer:
    from onnx_ops.artifact import copies
    from onnx_ops.ops.functions import inline_in_place

    progress(f"Inlining {args.source}")
    is_folder = args.source.is_dir()
    write = copies.of_folder if is_folder else copies.of_file
    write(args.source, args.target, inline_in_place)
    if not args.json:
        print(f"Wrote {args.target}, with every function expanded")
    return {"folder" if is_folder else "file": str(args.target)}
