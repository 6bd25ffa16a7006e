"""How the commands reach a checkpoint: through `te_softmax`, or through its cached export."""

import argparse
import contextlib
import importlib
import importlib.util
import os
from pathlib import Path
from types import ModuleType

from onnx_ops.artifact import cache
from onnx_ops.artifact.manifest import DTYPE_NAMES, GENERATION, MANIFEST_FILE, MODEL_FILE, Manifest
from onnx_ops.cli.terminal import progress


def import_te_softmax(purpose: str) -> ModuleType:
    """The one place where `onnx_ops` reaches up to `te_softmax`, and so to torch."""
    for package in ("torch", "transformers"):
        if importlib.util.find_spec(package) is None:
            raise RuntimeError(f"{purpose} needs {package}; run `pip install {package}`")
    return importlib.import_module("te_softmax")


def exported(args: argparse.Namespace, task: str) -> contextlib.AbstractContextManager[Path]:
    """The folder that `args.model` names, or else holds that model's folder in the cache."""
    from onnx_ops.runtime.devices import choose_device

    model = os.path.expanduser(args.model)
    asked = {name: getattr(args, name, None) for name in ("weights", "cache_dtype")}
    asked["dtype"] = DTYPE_NAMES.get(args.dtype)
    folder, trust = Path(model), args.trust_remote_code
    is_export = (folder / MODEL_FILE).is_file() and not (folder / "config.json").is_file()
    if is_export or (folder / MANIFEST_FILE).is_file():
        manifest = Manifest.read(folder)
        for name, wanted in asked.items():
            if wanted not in (None, found := getattr(manifest, name)):
                option = "--" + name.replace("_", "-")
                how = f"as {found}" if found else f"without {option}"
                raise ValueError(
                    f"{folder} was exported {how}; leave {option} out, or export it again"
                )
        return contextlib.nullcontext(folder)

    def export(new: Path) -> None:
        # First, so that torch loads its own CUDA libraries before ONNX Runtime loads any.
        te_softmax = import_te_softmax(f"{model} is not an exported folder, and exporting it")
        if args.device is not None:
            choose_device(args.device, fused=args.fused)  # fail before the download
        te_softmax.export_pretrained(
            args.model, new, trust_remote_code=trust, task=task, progress=progress, **asked
        )

    parts = [asked["dtype"] or "float32", asked["weights"], None if task == GENERATION else task]
    parts.append(asked["cache_dtype"] and f"{asked['cache_dtype']}-cache")
    kind = "-".join(filter(None, parts))
    return cache.entry(model, kind, export, runs_its_code=trust, progress=progress)
