"""The interactive chat of `generate --chat`: each line of standard input is a user's turn."""

import argparse
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from onnx_ops.cli.results import collect, show_logprobs
from onnx_ops.cli.terminal import progress

if TYPE_CHECKING:
    from onnx_ops.generation.generator import Generator

ANSWER_TOKENS = 1024
_LONGEST_LINE = 2**26

Messages = list[dict[str, str]]


def converse(
    generator: "Generator",
    system: Messages,
    settings: dict[str, Any],
    args: argparse.Namespace,
    times: list[float],
) -> list[dict[str, Any]]:
    most = ANSWER_TOKENS if args.max_new_tokens is None else args.max_new_tokens
    results, turns = [], [{"role": "user", "content": "Hello"}]
    fit(generator, system, turns, most, settings)  # fails before anyone has typed
    turns.clear()
    for line in lines():
        turns.append({"role": "user", "content": line})
        try:
            limit = fit(generator, system, turns, most, settings)
        except ValueError as error:
            if not sys.stdin.isatty():
                raise
            progress(f"error: {error}")
            turns.pop()
            continue
        tokens = generator.stream([system + turns], max_new_tokens=limit, **settings)
        results += collect([line], tokens, times, streams=not args.json)
        turns.append({"role": "assistant", "content": results[-1]["text"]})
        if not args.json:
            print(flush=True)
            show_logprobs(generator, results[-1:])
    return results


def lines() -> Iterator[str]:
    is_typed = sys.stdin.isatty()
    if is_typed:
        progress("Type a message. Ctrl-D ends the chat.")
    while True:
        if is_typed:
            print("> ", end="", file=sys.stderr, flush=True)
        line = sys.stdin.readline(_LONGEST_LINE)
        if not line:
            return
        if len(line) == _LONGEST_LINE:
            raise ValueError(f"a line has over {_LONGEST_LINE:,} characters; shorten it")
        if text := line.lstrip("\ufeff").strip():
            yield text


def fit(
    generator: "Generator", system: Messages, turns: Messages, most: int, settings: dict[str, Any]
) -> int:
    """Drops the oldest of `turns` until an answer has room, and returns how long it may be."""
    context = min(generator.manifest.max_positions, generator.cache_tokens or sys.maxsize)
    template = {name: settings.get(name) for name in ("tools", "template_options")}

    def room(messages: Messages) -> int:
        return context + 1 - len(generator.encode(system + messages, **template))

    if room(turns[-1:]) < 1:
        raise ValueError(f"that message does not fit the context of {context} tokens; shorten it")
    while (left := room(turns)) < min(most, context // 4) and len(turns) > 1:
        progress("The context is full, so the model no longer sees the oldest turn.")
        del turns[:2]
    return min(most, left)
