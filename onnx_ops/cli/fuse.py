"""Put our attention into a file that others exported."""

import argparse
import dataclasses

from onnx_ops.cli.common import Answer, path
from onnx_ops.cli.terminal import progress


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", type=path, metavar="IN", help="an .onnx file")
    parser.add_argument("target", type=path, metavar="OUT", help="the file to write")


def run(args: argparse.Namespace) -> Answer:
    from onnx_ops.artifact import copies
    from onnx_ops.fusion import fuse_in_place

    progress(f"Fusing {args.source}")
    outcomes = copies.of_file(args.source, args.target, fuse_in_place)
    if not args.json:
        fused = sum(outcome.fused for outcome in outcomes)
        print(*outcomes, f"Fused {fused} of {len(outcomes)}, and wrote {args.target}", sep="\n")
    nodes = [dataclasses.asdict(outcome) | {"fused": outcome.fused} for outcome in outcomes]
    return {"file": str(args.target), "nodes": nodes}
