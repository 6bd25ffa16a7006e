"""Imports between folders point one way, those inside functions included."""

import ast
import graphlib
from collections import defaultdict
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PACKAGES = ("onnx_ops", "te_softmax")


def imported(source):
    """Dotted names, each of a module or of something in one."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, "imports are absolute"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def folder_of(name, root):
    """A file at the top of a package counts as a folder of its own, and so does its __init__."""
    parts = name.split(".")[:2]
    path = root.joinpath(*parts)
    is_file = path.with_suffix(".py").is_file() and parts[-1] != "__init__"
    return ".".join(parts) if is_file or (path / "__init__.py").is_file() else parts[0]


def dependencies(root):
    found = defaultdict(set)
    for file in (file for package in PACKAGES for file in (root / package).rglob("*.py")):
        folder = folder_of(".".join(file.relative_to(root).with_suffix("").parts), root)
        # A package has its version before it imports anything that could ask for it.
        names = set(imported(file.read_text())) - {"onnx_ops.__version__"}
        found[folder] |= {folder_of(name, root) for name in names} - {folder}
    return found


def test_no_cycle_between_folders():
    graphlib.TopologicalSorter(dependencies(ROOT)).prepare()


def test_a_cycle_through_a_function_is_seen(tmp_path):
    for folder, source in {
        "a": "import onnx_ops.b",
        "b": "def f(): from onnx_ops import a",
    }.items():
        (tmp_path / "onnx_ops" / folder).mkdir(parents=True)
        (tmp_path / "onnx_ops" / folder / "__init__.py").write_text(source)
    with pytest.raises(graphlib.CycleError):
        graphlib.TopologicalSorter(dependencies(tmp_path)).prepare()


def test_onnx_ops_imports_nothing_above_it():
    for folder, needs in dependencies(ROOT).items():
        packages = {name.partition(".")[0] for name in needs}
        if folder.startswith("onnx_ops"):
            assert not packages & {"te_softmax", "torch", "transformers"}, folder
