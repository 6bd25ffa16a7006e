"""The exports that `generate` and `embed` keep: one entry for each source, type and task.

An entry is an exported folder with a record of what it was made from and of its files' sizes.
It is replaced whole, and never while a process holds it.
"""

import contextlib
import hashlib
import json
import os
import re
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from onnx_ops import __version__
from onnx_ops.artifact import staging
from onnx_ops.artifact.manifest import DATA_FILE, POOLING_FILE, TOKENIZER_FILE, Manifest

_RECORD_FILE = "cache.json"
_DIGITS = 12
# What transformers may read of a checkpoint folder. Logs and a trainer's state are not among them.
_READ = (
    "config*.json",
    "generation_config.json",
    "adapter_*",
    "*.safetensors",
    "pytorch_model*.bin",
    "*.index.json",
    "tokenizer*.json",
    "tokenizer.model*",
    "*.model",
    "*.tiktoken",
    "tekken.json",
    "vocab*",
    "merges.txt",
    "added_tokens.json",
    "special_tokens_map.json",
    "chat_template.*",
    "additional_chat_templates/*",
    "modules.json",
    "sentence_*_config.json",
    "[0-9]*_*/*",  # the modules of sentence-transformers
)


class _AlreadyMadeError(Exception):
    """Another process has made the same entry meanwhile."""


def cache_root() -> Path:
    if given := os.environ.get("TE_SOFTMAX_CACHE"):
        return Path(given).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "te-softmax"


@contextlib.contextmanager
def entry(
    model: str,
    dtype: str,
    export: Callable[[Path], object],
    *,
    runs_its_code: bool,
    progress: Callable[[str], None],
) -> Iterator[Path]:
    """Holds the model's folder. If that is missing, outdated or damaged, `export` writes it."""
    is_folder = os.path.isdir(model)
    source = str(Path(model).resolve()) if is_folder else model
    name = re.sub(r"[^\w.]+", "-", Path(source).name if is_folder else source)[-80:]
    digest = hashlib.sha256(os.fsencode(source)).hexdigest()[:_DIGITS]
    folder = cache_root() / f"{name}-{dtype}-{digest}"
    # Taken before the export, so that a change during it outdates the entry.
    origin = {
        "version": __version__,
        "files": _stamps(Path(source), runs_its_code) if is_folder else {},
    }
    if folder.is_dir():
        with staging.locked(folder, shared=True):
            if _is_current(folder, origin):
                yield folder
                return
    progress(f"Exporting {model} to {folder}")
    with (
        contextlib.suppress(_AlreadyMadeError),
        staging.staged_folder(
            folder,
            last=_RECORD_FILE,
            outdated=(DATA_FILE, POOLING_FILE, TOKENIZER_FILE),
            waiting=lambda: progress(f"Waiting for another process that uses {folder}"),
        ) as new,
    ):
        export(new)
        sizes = {path.name: path.stat().st_size for path in new.iterdir()}
        (new / _RECORD_FILE).write_text(json.dumps({"origin": origin, "sizes": sizes}, indent=2))
        if _is_current(folder, origin):
            raise _AlreadyMadeError
    _remove_unrecorded(folder, source)
    with staging.locked(folder, shared=True):
        yield folder


def _read_files(checkpoint: Path, with_code: bool) -> set[Path]:
    patterns = (*_READ, "*.py") if with_code else _READ
    paths = {path for pattern in patterns for path in checkpoint.glob(pattern)}
    for index in checkpoint.glob("*.index.json"):  # which may give the shards any names
        with contextlib.suppress(OSError, ValueError, LookupError, TypeError, AttributeError):
            shards = json.loads(index.read_bytes())["weight_map"].values()
            paths |= {checkpoint / name for name in set(shards)}
    return paths


def _stamps(checkpoint: Path, with_code: bool) -> dict[str, list[int]]:
    """The change time tells of a new file that was given the old one's size and date."""
    paths = _read_files(checkpoint, with_code)
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
        base = json.loads((checkpoint / "adapter_config.json").read_bytes())
        paths |= _read_files(Path(base["base_model_name_or_path"]).resolve(), with_code)
    found = {os.path.relpath(path, checkpoint): path.stat() for path in paths if path.is_file()}
    return {name: [s.st_size, s.st_mtime_ns, s.st_ctime_ns] for name, s in found.items()}


def _is_current(folder: Path, origin: dict[str, Any]) -> bool:
    try:
        record = json.loads((folder / _RECORD_FILE).read_bytes())
        return record["origin"] == origin and all(
            (folder / name).stat().st_size == size for name, size in record["sizes"].items()
        )
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        return False


def _remove_unrecorded(folder: Path, source: str) -> None:
    """Version 0.1.0 kept no record, and made another entry whenever any file had changed."""
    for other in folder.parent.glob(folder.name[:-_DIGITS] + "[0-9a-f]" * _DIGITS):
        with contextlib.suppress(OSError, ValueError):
            is_old = other != folder and not (other / _RECORD_FILE).exists()
            if is_old and Manifest.read(other).source == source:
                shutil.rmtree(other)
