"""The commands that need no torch. `te_softmax.cli` adds the rest."""

import argparse
import os
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from onnx_ops import __version__, files, fusion, info, native
from onnx_ops.generator import DEFAULT_NEW_TOKENS, Generator

if TYPE_CHECKING:
    Commands = argparse._SubParsersAction[argparse.ArgumentParser]


def make_parser(program: str) -> "tuple[argparse.ArgumentParser, Commands]":
    parser = argparse.ArgumentParser(
        prog=program, description="Fused softmax and attention that ship in ONNX."
    )
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    about = commands.add_parser("info", help="show versions, the GPU, and what is missing")
    about.set_defaults(run=lambda _: print(info.report()))
    fuse = commands.add_parser("fuse", help="put our attention into a file that others exported")
    fuse.add_argument("source", type=Path, metavar="IN", help="an .onnx file")
    fuse.add_argument("target", type=Path, metavar="OUT", help="the file to write")
    fuse.set_defaults(run=lambda args: _fuse(args.source, args.target))
    return parser, commands


def _fuse(source: Path, target: Path) -> None:
    model = files.load(source)
    with files.staged_file(target) as staged:
        outcomes = fusion.fuse_in_place(model)
        files.save(model, staged)
    for outcome in outcomes:
        print(outcome)
    print(
        f"Fused {sum(outcome.fused for outcome in outcomes)} of {len(outcomes)}, and wrote {target}"
    )


def add_generate(commands: "Commands", model_help: str) -> argparse.ArgumentParser:
    parser = commands.add_parser("generate", help="continue prompts in ONNX Runtime")
    parser.add_argument("model", help=model_help)
    parser.add_argument(
        "--prompt",
        action="extend",
        nargs="+",
        required=True,
        metavar="TEXT",
        help="one or more; they run as a batch",
    )
    parser.add_argument(
        "--max-new-tokens",
        type=int,
        default=DEFAULT_NEW_TOKENS,
        metavar="N",
        help="default: %(default)s",
    )
    parser.add_argument("--chat", action="store_true", help="ask through the model's chat template")
    parser.add_argument("--system", metavar="TEXT", help="a system message; implies --chat")
    parser.add_argument("--device", help="cpu, cuda or cuda:N; default: the GPU if there is one")
    parser.add_argument(
        "--temperature", type=float, help="default: 0 (greedy), or 1 with --top-k or --top-p"
    )
    parser.add_argument("--top-k", type=int, metavar="K", help="sample from the K likeliest tokens")
    parser.add_argument(
        "--top-p", type=float, metavar="P", help="sample from the likeliest tokens that add up to P"
    )
    parser.add_argument("--seed", type=int, help="makes sampling repeatable")
    parser.add_argument(
        "--no-fused",
        dest="fused",
        action="store_false",
        help="run stock ONNX Runtime, without our kernels",
    )
    return parser


def generate(folder: Path, args: argparse.Namespace) -> None:
    """Streams the text to standard output and the report to standard error."""
    generator = Generator(folder, device=args.device, fused=args.fused)
    narrowed = args.top_k is not None or args.top_p is not None
    system = [] if args.system is None else [{"role": "system", "content": args.system}]
    is_chat = args.chat or bool(system)
    tokens = generator.stream(
        [[*system, {"role": "user", "content": text}] for text in args.prompt]
        if is_chat
        else args.prompt,
        max_new_tokens=args.max_new_tokens,
        temperature=float(narrowed) if args.temperature is None else args.temperature,
        top_k=args.top_k,
        top_p=args.top_p,
        seed=args.seed,
    )
    before = native.kernel_launches() if args.fused else {}
    # The first prompt streams; the others, which advance with it, are printed after it.
    texts, times = ["" if is_chat else text for text in args.prompt], [time.perf_counter()]
    print(texts[0], end="", flush=True)
    for token in tokens:
        times.append(time.perf_counter())
        texts[token.index] += token.text or ""
        if token.index == 0:
            print(token.text, end="", flush=True)
    print("".join(f"\n\n{text}" for text in texts[1:]), flush=True)

    kernels = [name for name, count in before.items() if native.kernel_launches()[name] > count]
    provider = generator.provider + (", decoding in a CUDA graph" if generator.cuda_graph else "")
    print(f"\nspeed:    {_speed(times, len(texts))}\nprovider: {provider}", file=sys.stderr)
    print(f"kernels:  {', '.join(kernels) or 'standard ONNX operators only'}", file=sys.stderr)


def _speed(times: Sequence[float], prompts: int) -> str:
    count, seconds = len(times) - 1, times[-1] - times[0]
    if count == 0:
        return "0 tokens"
    text = f"{count} tokens in {seconds:.2f} s, {count / seconds:.1f} tokens/s"
    # The first two steps run the prompt and, on CUDA, capture the graph.
    if count > 2 * prompts:
        text += f" ({(count - 2 * prompts) / (times[-1] - times[2 * prompts]):.1f} once warm)"
    return text


def run(parser: argparse.ArgumentParser, argv: Sequence[str] | None) -> int:
    args = parser.parse_args(argv)
    try:
        args.run(args)
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except Exception as error:
        expected = isinstance(error, OSError | ValueError | RuntimeError | ArithmeticError)
        if not expected and not type(error).__module__.startswith("onnxruntime"):
            raise
        print(f"{parser.prog}: error: {error}", file=sys.stderr)
        return 1
    return 0


def main(argv: Sequence[str] | None = None) -> int:
    parser, commands = make_parser("python -m onnx_ops")
    add_generate(commands, "an exported folder").set_defaults(
        run=lambda args: generate(Path(args.model), args)
    )
    return run(parser, argv)
