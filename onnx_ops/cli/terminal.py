"""Prints so that text from a model or a file cannot give orders to a terminal."""

import sys
from typing import Any, TextIO, cast

_CONTROL_CODES = (*range(0x20), *range(0x7F, 0xA0))
_AS_TEXT = {code: ascii(chr(code))[1:-1] for code in _CONTROL_CODES if chr(code) not in "\n\t"}


class _Escaping:
    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        self._stream.write(text.translate(_AS_TEXT))
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


def escaping(stream: TextIO) -> TextIO:
    r"""A terminal that shows control codes as text, such as \x1b. A pipe or a file as it is."""
    return cast(TextIO, _Escaping(stream)) if stream and stream.isatty() else stream


def progress(what: str) -> None:
    print(what, file=escaping(sys.stderr), flush=True)


def tally(counts: dict[str, int]) -> str:
    return ", ".join(f"{count} {name}" for name, count in counts.items()) or "nothing"
