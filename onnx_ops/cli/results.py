"""Gathers and shows what `generate` gets."""

import math
import time
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

from onnx_ops.cli.terminal import progress

if TYPE_CHECKING:
    from onnx_ops.generation.answers import Token
    from onnx_ops.generation.generator import Generator


def collect(
    prompts: list[str], tokens: Iterable["Token"], times: list[float], *, streams: bool
) -> list[dict[str, Any]]:
    results: list[dict[str, Any]] = [
        {
            "prompt": prompt,
            "text": [],
            "token_ids": [],
            "finish_reason": "length",
            "reused_tokens": 0,
        }
        for prompt in prompts
    ]
    for token in tokens:
        times.append(time.perf_counter())
        result = results[token.index]
        result["text"].append(token.text)
        result["token_ids"].append(token.token_id)
        result["finish_reason"], result["reused_tokens"] = token.finish_reason, token.reused_tokens
        if token.logprobs is not None:
            finite = {n: p if math.isfinite(p) else None for n, p in token.logprobs.items()}
            result.setdefault("logprobs", []).append(finite)
        if streams:
            print(token.text, end="", flush=True)
    return [result | {"text": "".join(result["text"])} for result in results]


def show_logprobs(generator: "Generator", results: list[dict[str, Any]]) -> None:
    """A line for each token, which comes first on it."""
    assert generator.tokenizer is not None  # the prompts were texts
    for result in results:
        for picked, scores in zip(result["token_ids"], result.get("logprobs", ()), strict=False):
            shown = {n: -math.inf if p is None else p for n, p in ({picked: 0} | scores).items()}
            decode = generator.tokenizer.decode
            progress("  ".join(f"{decode([n], False)!r} {p:.3f}" for n, p in shown.items()))


def speed(times: Sequence[float], batch: int) -> str:
    count, seconds = len(times) - 1, times[-1] - times[0]
    if count == 0:
        return "0 tokens"
    text = f"{count} tokens in {seconds:.2f} s, {count / seconds:.1f} tokens/s"
    # The first two steps run the prompt and, on CUDA, capture the graphs.
    if count > 2 * batch:
        text += f" ({(count - 2 * batch) / (times[-1] - times[2 * batch]):.1f} once warm)"
    return text
