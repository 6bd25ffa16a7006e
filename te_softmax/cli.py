"""The `te-softmax` command."""

import argparse
import hashlib
import os
import re
import sys
from collections.abc import Sequence
from pathlib import Path

from onnx_ops import __version__, cli, runtime
from onnx_ops.folder import DTYPE_NAMES, GENERATION, MANIFEST_FILE, MODEL_FILE, TASKS, Manifest
from te_softmax.huggingface import DEFAULT_MAX_LENGTH, export_pretrained, verify_pretrained


def cache_root() -> Path:
    if given := os.environ.get("TE_SOFTMAX_CACHE"):
        return Path(given).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "te-softmax"


def _cache_folder(model: str, dtype: str) -> Path:
    """A checkpoint folder is exported again when one of its files changes."""
    identity: list[object] = [__version__, model]
    if (source := Path(model)).is_dir():
        files = sorted(path.resolve() for path in source.iterdir() if path.is_file())
        identity = [
            __version__,
            *((str(path), path.stat().st_size, path.stat().st_mtime_ns) for path in files),
        ]
        model = source.resolve().name
    digest = hashlib.sha256(repr(identity).encode()).hexdigest()[:12]
    return cache_root() / "-".join((re.sub(r"[^\w.]+", "-", model)[-80:], dtype, digest))


def _export(args: argparse.Namespace, folder: Path) -> None:
    if args.model.startswith((".", "/", "~")) and not Path(args.model).is_dir():
        raise FileNotFoundError(
            f"{args.model} is not a folder; expected a folder or a model's name on the Hub"
        )
    print(f"Exporting {args.model} to {folder}", file=sys.stderr)
    export_pretrained(
        args.model,
        folder,
        dtype=args.dtype,
        tokenizer=args.tokenizer,
        trust_remote_code=args.trust_remote_code,
        task=args.task,
        verify=args.verify,
    )


def _verify(args: argparse.Namespace) -> None:
    report = verify_pretrained(
        args.folder,
        args.source,
        device=args.device,
        max_length=args.max_length,
        trust_remote_code=args.trust_remote_code,
        progress=lambda what: print(f"Running {what}", file=sys.stderr),
    )
    print(report)
    if not report:
        raise RuntimeError(f"{args.folder} does not match its source model")


def _generate(args: argparse.Namespace) -> None:
    if args.device is not None:
        runtime.choose_device(args.device, fused=args.fused)  # fail before the download
    folder, dtype = Path(args.model), DTYPE_NAMES.get(args.dtype)
    if (folder / MANIFEST_FILE).is_file():
        if dtype not in (None, exported := Manifest.read(folder).dtype):
            raise ValueError(
                f"{folder} was exported as {exported}; leave --dtype out, or export it again"
            )
    else:
        folder = _cache_folder(args.model, dtype or "float32")
        if not all((folder / name).is_file() for name in (MANIFEST_FILE, MODEL_FILE)):
            _export(args, folder)
    cli.generate(folder, args)


def main(argv: Sequence[str] | None = None) -> int:
    parser, commands = cli.make_parser("te-softmax")
    generate = cli.add_generate(
        commands, "a name on the Hugging Face Hub, a checkpoint folder or an exported folder"
    )
    generate.set_defaults(run=_generate, tokenizer=None, task=GENERATION, verify=False)

    export = commands.add_parser("export", help="write a model as a folder for ONNX Runtime")
    export.add_argument("model", help="a name on the Hugging Face Hub, or a checkpoint folder")
    export.add_argument("out_dir", type=Path, help="the folder to write")
    export.add_argument("--tokenizer", help="its name or folder; default: the model's own")
    export.add_argument("--task", choices=TASKS, help="an encoder's head; default: its own")
    export.add_argument(
        "--no-verify", dest="verify", action="store_false", help="skip the quick check"
    )
    export.set_defaults(run=lambda args: _export(args, args.out_dir))

    verify = commands.add_parser("verify", help="compare an exported folder to its source model")
    verify.add_argument("folder", type=Path, help="an exported folder")
    verify.add_argument(
        "--source", help="its model's name or folder; default: the one it came from"
    )
    verify.add_argument("--device", help="cpu, cuda or cuda:N; default: the GPU if there is one")
    verify.add_argument(
        "--max-length",
        type=int,
        default=DEFAULT_MAX_LENGTH,
        metavar="N",
        help="caps the longest input; default: %(default)s",
    )
    verify.set_defaults(run=_verify)

    for command in (generate, export):
        command.add_argument("--dtype", choices=list(DTYPE_NAMES), help="default: float32")
    for command in (generate, export, verify):
        command.add_argument(
            "--trust-remote-code", action="store_true", help="let the checkpoint run its own code"
        )
    return cli.run(parser, argv)
