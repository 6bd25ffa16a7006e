"""Write a model as a folder for ONNX Runtime."""

import argparse
import dataclasses

from onnx_ops.artifact.manifest import TASKS, Manifest
from onnx_ops.cli.checkpoints import import_te_softmax
from onnx_ops.cli.common import Answer, add_cache_dtype, add_checkpoint_arguments, path
from onnx_ops.cli.terminal import progress


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", help="a name on the Hugging Face Hub, or a checkpoint folder")
    add("out_dir", type=path, help="the folder to write")
    add("--tokenizer", help="its name or folder; default: the model's own")
    add("--task", choices=TASKS, help="which head to export; default: its own")
    add("--no-verify", dest="verify", action="store_false", help="skip the quick check")
    add_checkpoint_arguments(parser)
    add_cache_dtype(parser)


def run(args: argparse.Namespace) -> Answer:
    folder = args.out_dir
    progress(f"Exporting {args.model} to {folder}")
    import_te_softmax("exporting").export_pretrained(
        args.model,
        folder,
        dtype=args.dtype,
        tokenizer=args.tokenizer,
        trust_remote_code=args.trust_remote_code,
        task=args.task,
        verify=args.verify,
        weights=args.weights,
        cache_dtype=args.cache_dtype,
        progress=progress,
    )
    return {"folder": str(folder), "manifest": dataclasses.asdict(Manifest.read(folder))}
