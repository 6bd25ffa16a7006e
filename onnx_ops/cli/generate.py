"""Continue prompts in ONNX Runtime, or chat."""

import argparse
import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING, Any

from onnx_ops.artifact.manifest import GENERATION, Manifest
from onnx_ops.cli import chat, checkpoints, controls
from onnx_ops.cli.common import (
    DEVICE_HELP,
    MODEL_HELP,
    Answer,
    add_cache_dtype,
    add_checkpoint_arguments,
)
from onnx_ops.cli.controls import sampling
from onnx_ops.cli.prompts import read_prompts
from onnx_ops.cli.results import collect, show_logprobs, speed
from onnx_ops.cli.terminal import tally
from onnx_ops.generation import DEFAULT_NEW_TOKENS
from onnx_ops.runtime import native

if TYPE_CHECKING:
    from onnx_ops.generation.generator import Generator


def add_arguments(parser: argparse.ArgumentParser, model_help: str = MODEL_HELP) -> None:
    add = parser.add_argument
    add("model", help=model_help)
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--prompt", action="extend", nargs="+", metavar="TEXT", help="one or more")
    source.add_argument(
        "--prompts-file", metavar="FILE", help="one prompt on each line; - is standard input"
    )
    most = f"default: {DEFAULT_NEW_TOKENS}, or {chat.ANSWER_TOKENS} in an interactive chat"
    add("--max-new-tokens", type=int, metavar="N", help=most)
    together = "how many prompts run together; default: %(default)s"
    add("--max-batch", type=int, default=32, metavar="N", help=together)
    add("--chat", action="store_true", help="use the chat template; with no prompt, chat with you")
    add("--system", metavar="TEXT", help="a system message; implies --chat")
    add("--device", help=DEVICE_HELP)
    add("--cache-tokens", type=int, metavar="N", help="the most tokens that the KV cache holds")
    add("--no-reuse", dest="reuse", action="store_false", help="compute every prompt in full")
    stock = "run stock ONNX Runtime, without our kernels"
    add("--no-fused", dest="fused", action="store_false", help=stock)
    # Short forms that scripts use, and that would now match two options
    add("--c", "--ch", dest="chat", action="store_true", help=argparse.SUPPRESS)
    add("--n", "--no", "--no-", dest="fused", action="store_false", help=argparse.SUPPRESS)
    add_checkpoint_arguments(parser)
    add_cache_dtype(parser)
    controls.add_arguments(parser)
    parser.set_defaults(usage_error=parser.error)


def run(args: argparse.Namespace) -> Answer:
    is_interactive = args.prompt is None and args.prompts_file is None
    if is_interactive and not _is_chat(args):
        args.usage_error("one of the arguments --prompt --prompts-file --chat is required")
    prompts, settings = [] if is_interactive else read_prompts(args), sampling(args)
    with checkpoints.exported(args, GENERATION) as folder:
        return generate(folder, prompts, settings, args)


def generate(
    folder: Path, prompts: list[str], settings: dict[str, Any], args: argparse.Namespace
) -> Answer:
    """Text goes to standard output, and streams if there is one prompt. The rest goes to errors.

    With no prompts it is a chat.
    """
    from onnx_ops.artifact.tokenizer import require_short

    manifest = Manifest.read(folder)
    for index, prompt in enumerate(prompts):  # before the model is loaded
        require_short(f"prompt {index}", len(prompt), manifest)

    from onnx_ops.generation.generator import Generator
    from onnx_ops.runtime.sessions import usual_options

    options = usual_options()
    options.log_severity_level = 4  # its errors are raised too, and its log prints names raw
    generator = Generator(
        folder,
        device=args.device,
        fused=args.fused,
        max_batch=args.max_batch,
        options=options,
        cache_tokens=getattr(args, "cache_tokens", None),
        reuse_prefixes=getattr(args, "reuse", True),
    )
    before = native.kernel_launches() if args.fused else {}
    times = [time.perf_counter()]
    system = [] if args.system is None else [{"role": "system", "content": args.system}]
    if prompts:
        results = _continue(generator, prompts, system, settings, args, times)
    else:
        results = chat.converse(generator, system, settings, args, times)

    kernels = [name for name, count in before.items() if native.kernel_launches()[name] > count]
    if prompts and not args.json:
        graph = ", decoding in a CUDA graph" if generator.cuda_graph else ""
        left = [f"unfused:  {tally(generator.unfused)}"] if generator.unfused else []
        cut = sum(result["finish_reason"] == "length" for result in results)
        print(
            f"\nspeed:    {speed(times, min(len(prompts), args.max_batch))}",
            f"provider: {generator.provider}{graph}",
            f"kernels:  {', '.join(kernels) or 'standard ONNX operators only'}",
            *left,
            f"finished: {len(results) - cut} by stop, {cut} by length",
            sep="\n",
            file=sys.stderr,
        )
    return {
        "results": results,
        "seconds": times[-1] - times[0],
        "provider": generator.provider,
        "cuda_graph": generator.cuda_graph,
        "kernels": kernels,
        "unfused": generator.unfused,
    }


def _is_chat(args: argparse.Namespace) -> bool:
    implied = (getattr(args, name, None) for name in ("system", "tools", "template_options"))
    return args.chat or any(value is not None for value in implied)


def _continue(
    generator: "Generator",
    prompts: list[str],
    system: chat.Messages,
    settings: dict[str, Any],
    args: argparse.Namespace,
    times: list[float],
) -> list[dict[str, Any]]:
    from tqdm import tqdm

    is_chat, streams = _is_chat(args), len(prompts) == 1 and not args.json
    most = DEFAULT_NEW_TOKENS if args.max_new_tokens is None else args.max_new_tokens
    tokens = generator.stream(
        [[*system, {"role": "user", "content": text}] for text in prompts] if is_chat else prompts,
        max_new_tokens=most,
        **settings,
    )
    times[0] = time.perf_counter()
    if streams and not is_chat:
        print(prompts[0], end="")
    bar = tqdm(
        tokens, total=len(prompts) * most, unit="token", delay=2, leave=False, disable=streams
    )
    results = collect(prompts, bar, times, streams=streams)
    if not args.json:
        texts = (result["prompt"] * (not is_chat) + result["text"] for result in results)
        print("" if streams else "\n\n".join(texts), flush=True)
        show_logprobs(generator, results)
    return results
