"""Reads what people give the commands: prompts, texts and JSON."""

import argparse
import io
import itertools
import json
import re
import sys
from pathlib import Path
from typing import Any

MOST_BYTES, MOST_PROMPTS = 2**28, 1_000_000


def read_prompts(args: argparse.Namespace) -> list[str]:
    if args.prompts_file is None:
        if "" in args.prompt:
            raise ValueError(f"prompt {args.prompt.index('')} is empty; give something to continue")
        return args.prompt
    name, text = _read(args.prompts_file)
    # Files that were joined have a mark at the start of each part.
    lines = (line[0].lstrip("\ufeff").strip() for line in re.finditer(r"[^\r\n]+", text))
    if not (prompts := list(itertools.islice(filter(None, lines), MOST_PROMPTS + 1))):
        raise ValueError(f"{name} holds no prompts; write one on each line")
    if len(prompts) > MOST_PROMPTS:
        raise ValueError(f"{name} holds over {MOST_PROMPTS:,} prompts; split it")
    return prompts


def read_texts(file: str) -> list[str]:
    """Empty lines count, so that each result stands where its line does."""
    name, text = _read(file)
    lines = itertools.islice(io.StringIO(text, newline=None), MOST_PROMPTS + 1)
    if not (texts := [line.removesuffix("\n").lstrip("\ufeff") for line in lines]):
        raise ValueError(f"{name} holds no texts; write one on each line")
    if len(texts) > MOST_PROMPTS:
        raise ValueError(f"{name} holds over {MOST_PROMPTS:,} texts; split it")
    return texts


def read_json(option: str, given: str) -> Any:
    """`given` is JSON itself if it starts like a list or an object, and else names a file."""
    name, text = (option, given) if given.lstrip().startswith(("[", "{")) else _read(given)
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{name} is not JSON: {error}") from None


def _read(file: str) -> tuple[str, str]:
    """What to call it, and its text."""
    if file == "-":
        name, data = "standard input", sys.stdin.buffer.read(MOST_BYTES + 1)
    else:
        with Path(file).expanduser().open("rb") as stream:
            name, data = file, stream.read(MOST_BYTES + 1)
    if len(data) > MOST_BYTES:
        raise ValueError(f"{name} is larger than {MOST_BYTES // 2**20} MiB; split it")
    try:
        return name, data.decode(json.detect_encoding(data))  # UTF-8, UTF-16 or UTF-32
    except UnicodeDecodeError:
        raise ValueError(f"{name} cannot be read as text; save it as UTF-8") from None
