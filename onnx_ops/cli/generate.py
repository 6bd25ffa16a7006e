"""Continue prompts in ONNX Runtime."""

import argparse
import json
import re
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from onnx_ops.artifact.manifest import GENERATION
from onnx_ops.cli import checkpoints
from onnx_ops.cli.common import DEVICE_HELP, Answer, add_checkpoint_arguments
from onnx_ops.generation import DEFAULT_NEW_TOKENS
from onnx_ops.runtime import native

_MODEL_HELP = "a name on the Hugging Face Hub, a checkpoint folder or an exported folder"


def add_arguments(parser: argparse.ArgumentParser, model_help: str = _MODEL_HELP) -> None:
    add, default = parser.add_argument, "default: %(default)s"
    add("model", help=model_help)
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("--prompt", action="extend", nargs="+", metavar="TEXT", help="one or more")
    source.add_argument(
        "--prompts-file", metavar="FILE", help="one prompt on each line; - is standard input"
    )
    add("--max-new-tokens", type=int, default=DEFAULT_NEW_TOKENS, metavar="N", help=default)
    together = f"how many prompts run together; {default}"
    add("--max-batch", type=int, default=32, metavar="N", help=together)
    add("--chat", action="store_true", help="ask through the model's chat template")
    add("--system", metavar="TEXT", help="a system message; implies --chat")
    add("--device", help=DEVICE_HELP)
    add("--temperature", type=float, help="default: 0 (greedy), or 1 with --top-k or --top-p")
    add("--top-k", type=int, metavar="K", help="sample from the K likeliest tokens")
    add(
        "--top-p", type=float, metavar="P", help="sample from the likeliest tokens that add up to P"
    )
    add("--seed", type=int, help="makes sampling repeatable")
    stock = "run stock ONNX Runtime, without our kernels"
    add("--no-fused", dest="fused", action="store_false", help=stock)
    add_checkpoint_arguments(parser)


def run(args: argparse.Namespace) -> Answer:
    prompts, settings = read_prompts(args), sampling(args)  # checked before any download
    with checkpoints.exported(args, GENERATION) as folder:
        return generate(folder, prompts, settings, args)


def read_prompts(args: argparse.Namespace) -> list[str]:
    if args.prompts_file is None:
        if "" in args.prompt:
            raise ValueError(f"prompt {args.prompt.index('')} is empty; give something to continue")
        return args.prompt
    is_piped = args.prompts_file == "-"
    name = "standard input" if is_piped else args.prompts_file
    data = sys.stdin.buffer.read() if is_piped else Path(name).expanduser().read_bytes()
    try:
        text = data.decode(json.detect_encoding(data))  # UTF-8, UTF-16 or UTF-32
    except UnicodeDecodeError:
        raise ValueError(f"{name} cannot be read as text; save it as UTF-8") from None
    # Files that were joined have a mark at the start of each part.
    lines = (line.lstrip("\ufeff").strip() for line in re.split(r"[\r\n]", text))
    if not (prompts := [line for line in lines if line]):
        raise ValueError(f"{name} holds no prompts; write one on each line")
    return prompts


def sampling(args: argparse.Namespace) -> dict[str, Any]:
    from onnx_ops.generation.sampling import Sampler

    narrowed = args.top_k is not None or args.top_p is not None
    settings = {
        "temperature": float(narrowed) if args.temperature is None else args.temperature,
        "top_k": args.top_k,
        "top_p": args.top_p,
        "seed": args.seed,
    }
    Sampler(0, **settings)  # checks them
    return settings


def generate(
    folder: Path, prompts: list[str], settings: dict[str, Any], args: argparse.Namespace
) -> Answer:
    """Text goes to standard output, and streams if there is one prompt. The rest goes to errors."""
    import onnxruntime as ort
    from tqdm import tqdm

    from onnx_ops.generation.generator import Generator

    options = ort.SessionOptions()
    options.log_severity_level = 4  # its errors are raised too, and its log prints names raw
    generator = Generator(
        folder, device=args.device, fused=args.fused, max_batch=args.max_batch, options=options
    )
    system = [] if args.system is None else [{"role": "system", "content": args.system}]
    is_chat = args.chat or bool(system)
    tokens = generator.stream(
        [[*system, {"role": "user", "content": text}] for text in prompts] if is_chat else prompts,
        max_new_tokens=args.max_new_tokens,
        **settings,
    )
    before = native.kernel_launches() if args.fused else {}
    results: list[dict[str, Any]] = [{"prompt": p, "text": "", "token_ids": []} for p in prompts]
    streams, times = len(prompts) == 1 and not args.json, [time.perf_counter()]
    unsaid = "" if is_chat else prompts[0]
    most = len(prompts) * args.max_new_tokens
    for token in tqdm(tokens, total=most, unit="token", delay=2, leave=False, disable=streams):
        times.append(time.perf_counter())
        results[token.index]["text"] += token.text
        results[token.index]["token_ids"].append(token.token_id)
        if streams:
            print(unsaid, token.text, sep="", end="", flush=True)
            unsaid = ""

    kernels = [name for name, count in before.items() if native.kernel_launches()[name] > count]
    if not args.json:
        texts = (result["prompt"] * (not is_chat) + result["text"] for result in results)
        print(unsaid if streams else "\n\n".join(texts), flush=True)
        graph = ", decoding in a CUDA graph" if generator.cuda_graph else ""
        print(
            f"\nspeed:    {_speed(times, min(len(prompts), args.max_batch))}",
            f"provider: {generator.provider}{graph}",
            f"kernels:  {', '.join(kernels) or 'standard ONNX operators only'}",
            sep="\n",
            file=sys.stderr,
        )
    return {
        "results": results,
        "seconds": times[-1] - times[0],
        "provider": generator.provider,
        "cuda_graph": generator.cuda_graph,
        "kernels": kernels,
    }


def _speed(times: Sequence[float], batch: int) -> str:
    count, seconds = len(times) - 1, times[-1] - times[0]
    if count == 0:
        return "0 tokens"
    text = f"{count} tokens in {seconds:.2f} s, {count / seconds:.1f} tokens/s"
    # The first two steps run the prompt and, on CUDA, capture the graph.
    if count > 2 * batch:
        text += f" ({(count - 2 * batch) / (times[-1] - times[2 * batch]):.1f} once warm)"
    return text
