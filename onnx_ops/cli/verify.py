"""Compare an exported folder to its source model."""

import argparse
import dataclasses
import math

from onnx_ops.cli.checkpoints import import_te_softmax
from onnx_ops.cli.common import DEVICE_HELP, Answer, add_checkpoint_arguments, path
from onnx_ops.cli.terminal import progress


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("folder", type=path, help="an exported folder")
    add("--source", help="its model's name or folder; default: the one it came from")
    add("--device", help=DEVICE_HELP)
    longest = "caps the longest input; default: %(default)s"
    add("--max-length", type=int, default=8192, metavar="N", help=longest)
    add_checkpoint_arguments(parser, dtype=False)


def run(args: argparse.Namespace) -> Answer:
    report = import_te_softmax("verifying").verify_pretrained(
        args.folder,
        args.source,
        device=args.device,
        max_length=args.max_length,
        trust_remote_code=args.trust_remote_code,
        progress=progress,
    )
    if not args.json:
        print(report)
    if not report:
        progress(f"te-softmax: error: {args.folder} does not match its source model")
    rows = [
        dataclasses.asdict(row)
        | {"ok": row.ok, "error": row.error if row.error < math.inf else None}
        for row in report.rows
    ]
    quality = {"quality": dataclasses.asdict(report.quality)} if report.quality else {}
    return {"ok": report.ok, "rows": rows, **quality}
