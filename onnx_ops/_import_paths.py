"""Serves the import paths of both packages that no file stands behind. Each loads on first use."""

import functools
import importlib
import importlib.util
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_PASSES = "arithmetic attention caches decode_step layers rotary shapes sizes"
# A released module, and the module that it is now.
MOVED = {
    "onnx_ops.batch": "onnx_ops.generation.batch",
    "onnx_ops.chat": "onnx_ops.artifact.chat",
    "onnx_ops.checks": "onnx_ops.generation.checks",
    "onnx_ops.cli_generate": "onnx_ops.cli.generate",
    "onnx_ops.files": "onnx_ops.graph.files",
    "onnx_ops.folder": "onnx_ops.artifact.manifest",
    "onnx_ops.functions": "onnx_ops.ops.functions",
    "onnx_ops.generator": "onnx_ops.generation.generator",
    "onnx_ops.info": "onnx_ops.cli.info",
    "onnx_ops.lowering.attention": "onnx_ops.ops.attention",
    "onnx_ops.lowering.masks": "onnx_ops.ops.masks",
    "onnx_ops.lowering.packing": "onnx_ops.ops.packing",
    "onnx_ops.lowering.softmax": "onnx_ops.ops.softmax",
    "onnx_ops.native": "onnx_ops.runtime.native",
    "onnx_ops.operators": "onnx_ops.ops.table",
    "onnx_ops.rewrites.patterns": "onnx_ops.graph.patterns",
    **{f"onnx_ops.rewrites.{name}": f"onnx_ops.passes.{name}" for name in _PASSES.split()},
    "onnx_ops.sampling": "onnx_ops.generation.sampling",
    "onnx_ops.staging": "onnx_ops.artifact.staging",
    "onnx_ops.text": "onnx_ops.artifact.tokenizer",
    "onnx_ops.workspace": "onnx_ops.generation.workspace",
    "te_softmax.fmha": "te_softmax.compat.fmha",
    "te_softmax.megatron": "te_softmax.compat.megatron",
    "te_softmax.mlperf": "te_softmax.compat.mlperf",
    "te_softmax.transformer_engine": "te_softmax.compat.transformer_engine",
    "te_softmax.verification": "te_softmax.exporting.verification",
}
# A released module that is gone, and the modules that hold its names.
SPLIT = {
    "onnx_ops.lowering": [],
    "onnx_ops.rewrites": ["onnx_ops.passes"],
    "te_softmax.cli": ["onnx_ops.cli.program", "onnx_ops.artifact.cache"],
}


def serve(name: str, *homes: str) -> None:
    """Gives a module its submodules, old and new, and the names in `homes`, as attributes."""
    module = sys.modules[name]
    vars(module)["__getattr__"] = functools.partial(_attribute, module, homes)
    vars(module)["__dir__"] = lambda: {*vars(module), *module.__all__}


def _attribute(module: ModuleType, homes: tuple[str, ...], name: str) -> Any:
    path, places = f"{module.__name__}.{name}", map(importlib.import_module, homes)
    if name == "__all__":
        return [key for p in places for key in getattr(p, "__all__", vars(p)) if key[0] != "_"]
    if not name.startswith("_"):  # tools probe every module for such names
        if hasattr(module, "__path__") and importlib.util.find_spec(path):
            return importlib.import_module(path)
        for place in places:
            if hasattr(place, name):
                return getattr(place, name)
    raise AttributeError(f"module {module.__name__!r} has no attribute {name!r}")


class _Importer:
    def find_spec(self, name: str, *_: Any, **__: Any) -> ModuleSpec | None:
        loader: Any = self
        return ModuleSpec(name, loader, is_package=True) if name in MOVED | SPLIT else None

    def create_module(self, spec: ModuleSpec) -> None:
        """An ordinary module will do."""

    def exec_module(self, module: ModuleType) -> None:
        if (name := module.__name__) in MOVED:
            sys.modules[name] = importlib.import_module(MOVED[name])
        else:
            serve(name, *SPLIT[name])


# It goes first, since an old folder's leftover __pycache__ would pass for a package.
sys.meta_path.insert(0, _Importer())
