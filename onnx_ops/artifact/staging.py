"""Writing so that a failure or an interruption leaves what was there before."""

import contextlib
import fcntl
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

_PREFIX = ".te-softmax-unfinished-"
_NEW, _REPLACED = "new", "replaced"


@contextlib.contextmanager
def staged_folder(
    folder: Path,
    last: str,
    *,
    outdated: Sequence[str] = (),
    waiting: Callable[[], None] | None = None,
) -> Iterator[Path]:
    """An empty folder, whose files are in `folder` on success. The one named `last` moves last.

    A new folder appears whole. One that exists keeps its identity and its other files, except
    those named as `outdated`. `waiting` is as for `locked`.
    """
    folder = folder.resolve()
    nearest = require_folder(folder)
    with _scratch(nearest) as scratch:
        staging = scratch / _NEW
        staging.mkdir()
        yield staging
        if not folder.exists():
            folder.parent.mkdir(parents=True, exist_ok=True)
            try:
                staging.rename(folder)
                return
            except OSError:
                if not folder.is_dir():  # or else another export has just made it
                    raise
        names = sorted(os.listdir(staging), key=lambda name: name == last)
        with locked(folder, waiting=waiting):
            _replace_all(names, outdated, staging, folder, scratch / _REPLACED)


@contextlib.contextmanager
def staged_file(path: Path) -> Iterator[Path]:
    """Where to write in place of `path`. Files written beside that move with it."""
    if not path.parent.is_dir() or (path.exists() and not path.is_file()):
        raise FileNotFoundError(f"cannot write {path}; give a file name in a folder that exists")
    with staged_folder(path.parent, last=path.name) as staging:
        yield staging / path.name


def require_folder(folder: Path) -> Path:
    """Checks that it can be written or made. Returns it, or the nearest parent that exists."""
    nearest = next(place for place in (folder, *folder.parents) if place.exists())
    if not nearest.is_dir():
        raise NotADirectoryError(f"{nearest} is a file; give a folder to write into")
    if not os.access(nearest, os.W_OK):
        raise PermissionError(f"{nearest} cannot be written to; give another folder")
    return nearest


def _replace_all(
    names: list[str], outdated: Sequence[str], source: Path, target: Path, aside: Path
) -> None:
    """All or none. The last name is missing meanwhile, so that no mixture can pass for whole."""
    for name in names:
        if (target / name).is_file():
            shutil.copymode(target / name, source / name)
        elif (target / name).exists():
            raise FileExistsError(f"{target / name} is not an ordinary file; give another name")
    aside.mkdir()
    old = [name for name in reversed(names) if len(names) > 1 and os.path.lexists(target / name)]
    old += [name for name in outdated if name not in names and (target / name).is_file()]
    moves = [(target / name, aside / name) for name in old]
    moves += [(source / name, target / name) for name in names]
    try:
        for before, after in moves:
            before.replace(after)
    except BaseException:
        for before, after in reversed(moves if len(moves) > 1 else []):
            if os.path.lexists(after) and not os.path.lexists(before):
                after.replace(before)
        raise


@contextlib.contextmanager
def _scratch(parent: Path) -> Iterator[Path]:
    """Locked while in use, so that one left by a killed process can be told, and removed."""
    for stale in parent.glob(f"{_PREFIX}*/{_NEW}"):
        with contextlib.suppress(OSError), _opened(stale.parent) as descriptor:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if not (stale.parent / _REPLACED).exists():  # which may hold the only copy of a file
                shutil.rmtree(stale.parent)
    with tempfile.TemporaryDirectory(prefix=_PREFIX, dir=parent) as scratch, locked(Path(scratch)):
        yield Path(scratch)


@contextlib.contextmanager
def locked(
    folder: Path, *, shared: bool = False, waiting: Callable[[], None] | None = None
) -> Iterator[None]:
    """Keeps `staged_folder` from changing it. `waiting` is called if it is not free at once."""
    kind = fcntl.LOCK_SH if shared else fcntl.LOCK_EX
    with _opened(folder) as descriptor:
        with contextlib.suppress(OSError):  # some network file systems have no such locks
            try:
                fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
            except BlockingIOError:
                if waiting:
                    waiting()
                fcntl.flock(descriptor, kind)
        yield


@contextlib.contextmanager
def _opened(folder: Path) -> Iterator[int]:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)
