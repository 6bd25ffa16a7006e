"""Turns a failure to load a checkpoint or a tokenizer into one plain sentence."""

import contextlib
import textwrap
from collections.abc import Iterator


@contextlib.contextmanager
def reading(what: str) -> Iterator[None]:
    """Each library and file format fails in its own way, and some at great length."""
    try:
        yield
    except Exception as error:
        reason = " ".join(str(error).split())
        if "trust_remote_code" in reason:
            reason = (
                "it would run code from its repository. If you trust that, pass "
                "--trust-remote-code, or trust_remote_code=True"
            )
        elif isinstance(error, MemoryError) or "allocate memory" in reason:
            reason = "there is not enough memory; free some, or export it as float16"
        elif not isinstance(error, OSError | ValueError | ImportError):
            reason = (
                f"its files are damaged or do not agree ({type(error).__name__}: {reason[:150]})"
            )
        kind = OSError if isinstance(error, OSError) else ValueError
        raise kind(f"cannot load {what}: {textwrap.shorten(reason, 280)}") from error
