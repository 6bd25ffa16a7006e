"""The arguments that several commands take, and the type of their answers."""

import argparse
import os
from pathlib import Path
from typing import Any

from onnx_ops.artifact.manifest import CACHE_DTYPES, DTYPE_NAMES, WEIGHTS

Answer = dict[str, Any]
DEVICE_HELP = "cpu, cuda or cuda:N; default: the GPU if there is one"
MODEL_HELP = "a name on the Hugging Face Hub, a checkpoint folder or an exported folder"


def path(text: str) -> Path:
    if not text:
        raise argparse.ArgumentTypeError("the path is empty")
    return Path(os.path.expanduser(text))


def add_cache_dtype(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--cache-dtype", choices=CACHE_DTYPES, help="of keys and values")


def add_checkpoint_arguments(parser: argparse.ArgumentParser, *, dtype: bool = True) -> None:
    if dtype:
        parser.add_argument("--dtype", choices=list(DTYPE_NAMES), help="default: float32")
        parser.add_argument("--weights", choices=WEIGHTS, help="quantise them; default: do not")
    parser.add_argument(
        "--trust-remote-code", action="store_true", help="let the checkpoint run its own code"
    )
