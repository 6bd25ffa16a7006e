"""The `te-softmax` command."""

import argparse
import contextlib
import dataclasses
import functools
import math
import os
from collections.abc import Sequence
from pathlib import Path

from onnx_ops.artifact import cache
from onnx_ops.artifact.manifest import (
    DTYPE_NAMES,
    GENERATION,
    MANIFEST_FILE,
    MODEL_FILE,
    TASKS,
    Manifest,
)
from onnx_ops.cli import program as cli
from onnx_ops.cli.generate import DEVICE_HELP
from onnx_ops.runtime import sessions
from te_softmax.huggingface import DEFAULT_MAX_LENGTH, export_pretrained, verify_pretrained


def _write(args: argparse.Namespace, folder: Path) -> None:
    export_pretrained(
        args.model,
        folder,
        dtype=args.dtype,
        tokenizer=args.tokenizer,
        trust_remote_code=args.trust_remote_code,
        task=args.task,
        verify=args.verify,
        progress=cli.progress,
    )


def _export(args: argparse.Namespace) -> cli.Answer:
    folder = args.out_dir
    cli.progress(f"Exporting {args.model} to {folder}")
    _write(args, folder)
    return {"folder": str(folder), "manifest": dataclasses.asdict(Manifest.read(folder))}


def _verify(args: argparse.Namespace) -> cli.Answer:
    report = verify_pretrained(
        args.folder,
        args.source,
        device=args.device,
        max_length=args.max_length,
        trust_remote_code=args.trust_remote_code,
        progress=cli.progress,
    )
    if not args.json:
        print(report)
    if not report:
        cli.progress(f"te-softmax: error: {args.folder} does not match its source model")
    rows = [
        dataclasses.asdict(row)
        | {"ok": row.ok, "error": row.error if row.error < math.inf else None}
        for row in report.rows
    ]
    return {"ok": report.ok, "rows": rows}


def _exported(held: contextlib.ExitStack, args: argparse.Namespace) -> Path:
    """The folder that `generate` was given, or the model's in the cache, which `held` keeps."""
    if args.device is not None:
        sessions.choose_device(args.device, fused=args.fused)  # fail before the download
    folder, dtype = Path(os.path.expanduser(args.model)), DTYPE_NAMES.get(args.dtype)
    is_export = (folder / MODEL_FILE).is_file() and not (folder / "config.json").is_file()
    if is_export or (folder / MANIFEST_FILE).is_file():
        if dtype not in (None, exported := Manifest.read(folder).dtype):
            raise ValueError(
                f"{folder} was exported as {exported}; leave --dtype out, or export it again"
            )
        return folder
    entry = cache.entry(
        os.path.expanduser(args.model),
        dtype or "float32",
        functools.partial(_write, args),
        runs_its_code=args.trust_remote_code,
        progress=cli.progress,
    )
    return held.enter_context(entry)


def main(argv: Sequence[str] | None = None) -> int:
    program, held = cli.Program("te-softmax"), contextlib.ExitStack()
    generate = program.add_generate(
        "a name on the Hugging Face Hub, a checkpoint folder or an exported folder",
        functools.partial(_exported, held),
    )
    generate.set_defaults(tokenizer=None, task=GENERATION, verify=False)

    export = program.add("export", "write a model as a folder for ONNX Runtime", _export)
    export.add_argument("model", help="a name on the Hugging Face Hub, or a checkpoint folder")
    export.add_argument("out_dir", type=cli.path, help="the folder to write")
    export.add_argument("--tokenizer", help="its name or folder; default: the model's own")
    export.add_argument("--task", choices=TASKS, help="an encoder's head; default: its own")
    export.add_argument(
        "--no-verify", dest="verify", action="store_false", help="skip the quick check"
    )

    verify = program.add("verify", "compare an exported folder to its source model", _verify)
    verify.add_argument("folder", type=cli.path, help="an exported folder")
    verify.add_argument(
        "--source", help="its model's name or folder; default: the one it came from"
    )
    verify.add_argument("--device", help=DEVICE_HELP)
    verify.add_argument(
        "--max-length",
        type=int,
        default=DEFAULT_MAX_LENGTH,
        metavar="N",
        help="caps the longest input; default: %(default)s",
    )

    for command in (generate, export):
        command.add_argument("--dtype", choices=list(DTYPE_NAMES), help="default: float32")
    for command in (generate, export, verify):
        command.add_argument(
            "--trust-remote-code", action="store_true", help="let the checkpoint run its own code"
        )
    with held:
        return program.run(argv)
