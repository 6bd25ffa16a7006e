"""Serves the import paths of both packages that no file stands behind. Each loads on first use."""

import functools
import importlib
import importlib.util
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


def _moved(old: str, new: str, modules: str) -> dict[str, str]:
    return {f"{old}.{name}": f"{new}.{name}" for name in modules.split()}


# A module as users import it, and where it lies.
_MOVED = {
    **_moved("onnx_ops", "onnx_ops.artifact", "chat staging"),
    **_moved("onnx_ops", "onnx_ops.generation", "batch checks generator sampling workspace"),
    **_moved("onnx_ops.lowering", "onnx_ops.ops", "masks packing"),
    **_moved("onnx_ops.rewrites", "onnx_ops.passes", "arithmetic attention caches decode_step"),
    **_moved("onnx_ops.rewrites", "onnx_ops.passes", "layers rotary shapes sizes"),
    **_moved("te_softmax", "te_softmax.compat", "fmha megatron mlperf transformer_engine"),
    "te_softmax.flash_attn": "te_softmax.compat.flash_attn",
    "onnx_ops.cli_generate": "onnx_ops.cli.generate",
    "onnx_ops.files": "onnx_ops.graph.files",
    "onnx_ops.folder": "onnx_ops.artifact.manifest",
    "onnx_ops.functions": "onnx_ops.ops.functions",
    "onnx_ops.info": "onnx_ops.cli.info",
    "onnx_ops.native": "onnx_ops.runtime.native",
    "onnx_ops.rewrites.patterns": "onnx_ops.graph.patterns",
    "onnx_ops.text": "onnx_ops.artifact.tokenizer",
    "te_softmax.huggingface.trace": "te_softmax.folders.trace",
    "te_softmax.verification": "te_softmax.exporting.verification",
}
# A released module that is gone, and the modules of `onnx_ops` that hold its names.
_SPLIT = {
    "onnx_ops.lowering": "",
    "onnx_ops.lowering.attention": "ops.attention ops.cached_attention ops.packed_attention",
    "onnx_ops.lowering.softmax": "ops.softmax ops.packed_softmax",
    "onnx_ops.operators": "ops.table ops.schema",
    "onnx_ops.rewrites": "passes",
    "te_softmax.cli": "cli.program artifact.cache",
}


def serve(name: str, *homes: str) -> None:
    """Gives a module its submodules, old and new, and the names in `homes`, as attributes."""
    module = sys.modules[name]
    vars(module)["__getattr__"] = functools.partial(_attribute, module, homes)
    vars(module)["__dir__"] = lambda: {*vars(module), *module.__all__}


def _attribute(module: ModuleType, homes: tuple[str, ...], name: str) -> Any:
    path, places = f"{module.__name__}.{name}", map(importlib.import_module, homes)
    if name == "__all__":
        return sorted(key for place in places for key in vars(place) if not key.startswith("_"))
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
        return ModuleSpec(name, loader, is_package=True) if name in _MOVED | _SPLIT else None

    def create_module(self, spec: ModuleSpec) -> None:
        """An ordinary module will do."""

    def exec_module(self, module: ModuleType) -> None:
        if (name := module.__name__) in _MOVED:
            sys.modules[name] = importlib.import_module(_MOVED[name])
        else:
            serve(name, *(f"onnx_ops.{home}" for home in _SPLIT[name].split()))


# It goes first, since an old folder's leftover __pycache__ would pass for a package.
sys.meta_path.insert(0, _Importer())
