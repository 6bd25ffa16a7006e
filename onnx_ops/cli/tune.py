"""Write an export's graph as it runs on CUDA, for a server without Python."""

import argparse
import functools

from onnx_ops.cli.common import Answer, path
from onnx_ops.cli.terminal import progress, tally


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("source", type=path, metavar="IN", help="an exported folder, or its model.onnx")
    add("target", type=path, metavar="OUT", help="the .onnx file to write")


def run(args: argparse.Namespace) -> Answer:
    from onnx_ops.artifact import copies
    from onnx_ops.artifact.manifest import MODEL_FILE, Manifest
    from onnx_ops.passes import tuning

    source = args.source.parent if args.source.name == MODEL_FILE else args.source
    manifest, model = Manifest.read(source), source / MODEL_FILE
    if args.target.suffix != ".onnx" or args.target.resolve() == model.resolve():
        raise ValueError(
            f"cannot write {args.target}; name a new file that ends in .onnx, such as "
            f"{source / 'tuned.onnx'}"
        )
    progress(f"Tuning {model}")
    tune = functools.partial(tuning.tune, max_positions=manifest.position_count)
    unfused = copies.of_file(model, args.target, tune)
    if not args.json:
        print(f"Wrote {args.target}. Unfused between attention nodes: {tally(unfused)}")
    return {"file": str(args.target), "unfused": unfused}
