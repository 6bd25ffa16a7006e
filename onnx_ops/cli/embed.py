"""Turn texts into vectors, or into a classifier's or reranker's logits."""

import argparse
import json
from typing import Any

from onnx_ops.artifact.manifest import FEATURES, SEQUENCE_CLASSIFICATION
from onnx_ops.artifact.staging import staged_file
from onnx_ops.cli import checkpoints
from onnx_ops.cli.common import DEVICE_HELP, MODEL_HELP, Answer, add_checkpoint_arguments, path
from onnx_ops.cli.prompts import read_texts
from onnx_ops.cli.terminal import progress, tally


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", help=MODEL_HELP)
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("--text", action="extend", nargs="+", help="one or more")
    source.add_argument(
        "--texts-file", metavar="FILE", help="one text on each line; - is standard input"
    )
    add("--output", type=path, metavar="FILE", help="a .npy file; default: print a line for each")
    add("--logits", action="store_true", help="use the model's classifier")
    add("--query", metavar="TEXT", help="give a reranker this with each text; implies --logits")
    prompt = parser.add_mutually_exclusive_group()
    prompt.add_argument("--prompt-name", metavar="NAME", help="one of the checkpoint's prompts")
    prompt.add_argument("--prompt", metavar="TEXT", help="goes before each text")
    add(
        "--max-length", type=int, metavar="N", help="tokens of each text; default: the checkpoint's"
    )
    add("--device", help=DEVICE_HELP)
    stock = "run stock ONNX Runtime, without our kernels"
    add("--no-fused", dest="fused", action="store_false", help=stock)
    add_checkpoint_arguments(parser)


def run(args: argparse.Namespace) -> Answer:
    import numpy as np

    texts = args.text or read_texts(args.texts_file)
    if args.output is None:
        name, rows, answer = _encode(texts, args)
        for row in () if args.json else rows:
            print(json.dumps(row.tolist()))
        return answer | ({name: rows.tolist()} if args.json else {})
    if args.output.suffix != ".npy":
        raise ValueError(f"--output is {args.output}; expected a name that ends in .npy")
    with staged_file(args.output) as staged:
        name, rows, answer = _encode(texts, args)
        np.save(staged, rows)
    progress(f"Wrote {name} of shape {list(rows.shape)} to {args.output}")
    return answer | {"output": str(args.output)}


def _encode(texts: list[str], args: argparse.Namespace) -> tuple[str, Any, Answer]:
    """What the rows are called, the rows, and the rest of the answer."""
    has_logits = args.logits or args.query is not None
    with checkpoints.exported(args, SEQUENCE_CLASSIFICATION if has_logits else FEATURES) as folder:
        from onnx_ops.embedding.encoder import Encoder

        settings = {"device": args.device, "fused": args.fused, "max_length": args.max_length}
        encoder = Encoder(folder, **settings)
    if encoder.manifest.task != FEATURES and not has_logits:
        raise ValueError(
            f"{args.model} holds a classifier; pass --logits, or --query for a reranker"
        )
    if encoder.manifest.task == FEATURES and has_logits:
        raise ValueError(
            f"{args.model} holds an embedder; --logits and --query need a classifier or reranker"
        )
    options = {"prompt_name": args.prompt_name, "prompt": args.prompt, "progress": True}
    answer: Answer = {"provider": encoder.provider, "unfused": encoder.unfused}
    if encoder.unfused:
        progress(f"Unfused between attention nodes: {tally(encoder.unfused)}")
    if not has_logits:
        return "vectors", encoder.embed(texts, **options), answer
    given = texts if args.query is None else [(args.query, text) for text in texts]
    return "logits", encoder.logits(given, **options), answer | {"labels": encoder.manifest.labels}
