"""Writes a changed copy of a model's file or of an exported folder, for the commands."""

import shutil
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import onnx_ir as ir

from onnx_ops.artifact import staging
from onnx_ops.artifact.manifest import MANIFEST_FILE, MODEL_FILE, Manifest
from onnx_ops.graph import files

Report = TypeVar("Report")


def of_file(source: Path, target: Path, change: Callable[[ir.Model], Report]) -> Report:
    """`target` may be `source`."""
    model = files.load(source)
    weights = files.weight_files(model)
    with staging.staged_file(target) as staged:
        report = change(model)
        files.save(model, staged)
        folder = target.parent.resolve()
        is_in_place = folder / target.name == source.parent.resolve() / source.name
        for written in staged.parent.iterdir():
            if (folder / written.name).resolve() in weights and not is_in_place:
                raise FileExistsError(
                    f"writing {target} would replace {written.name}, which holds the weights of "
                    f"{source}; give another name or folder"
                )
    return report


def of_folder(source: Path, target: Path, change: Callable[[ir.Model], object]) -> None:
    """Changes each model in an exported folder, and copies the other files beside them."""
    Manifest.read(source)
    if target.suffix == ".onnx":
        raise ValueError(
            f"{source} is a folder, but {target} names a file; give two folders, or "
            f"{source / MODEL_FILE} as the source"
        )
    files.require_model(source / MODEL_FILE)
    paths = [path for path in sorted(source.iterdir()) if path.is_file()]
    real = {path: files.require_beside(path, source / MODEL_FILE) for path in paths}
    with staging.staged_folder(target, last=MANIFEST_FILE) as staged:
        weights: set[Path] = set()
        for path in (path for path in paths if path.suffix == ".onnx"):
            model = files.load(path)
            weights |= files.weight_files(model)
            change(model)
            files.save(model, staged / path.name)
        for path in paths:
            if real[path] not in weights and not (staged / path.name).exists():
                shutil.copyfile(path, staged / path.name)
