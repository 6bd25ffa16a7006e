"""Each module of version 0.1.0 can still be imported in every way.

released_imports.txt lists them, each with the names that it still serves. It is never regenerated.
"""

import importlib
import pickle
import subprocess
import sys
from pathlib import Path

import pytest

import onnx_ops
import te_softmax

LINES = Path(__file__).with_name("released_imports.txt").read_text().splitlines()
RELEASED = {module: names.split() for module, _, names in (line.partition(":") for line in LINES)}
FORMS = {
    "import": "import {module} as found",
    "from": "from {parent} import {child} as found",
    "attribute": "import {package}; found = {module}",
}


@pytest.mark.parametrize("module", RELEASED)
def test_names_are_the_objects_of_today(module):
    for name in RELEASED[module]:
        thing = getattr(importlib.import_module(module), name)
        assert pickle.loads(f"c{module}\n{name}\n.".encode()) is thing
        if isinstance(thing, type) and thing.__module__.startswith(("onnx_ops", "te_softmax")):
            assert getattr(sys.modules[thing.__module__], thing.__name__) is thing
            assert Path(sys.modules[thing.__module__].__file__).is_file()
            assert sys.modules[thing.__module__].__name__ == thing.__module__


@pytest.mark.parametrize("form", FORMS)
def test_each_form_in_a_new_process(form):
    """In this process, an earlier import may have done the work."""
    script = ["from importlib import import_module"]
    for module, names in RELEASED.items():
        parent, _, child = module.rpartition(".")
        package = module.partition(".")[0]
        is_loaded_on_use = parent == "te_softmax.huggingface"  # as it was in 0.1.0
        if parent and not (form == "attribute" and is_loaded_on_use):
            script.append(FORMS[form].format_map(locals()))
            script.append(f"assert found is import_module({module!r})")
            script += (f"found.{name}" for name in names)
    subprocess.run([sys.executable, "-c", "\n".join(script)], check=True)


def test_a_moved_module_is_the_module_itself():
    """So patching it by its old name takes effect."""
    assert te_softmax.megatron is importlib.import_module("te_softmax.compat.megatron")
    assert onnx_ops.native is importlib.import_module("onnx_ops.runtime.native")
    assert onnx_ops.native.__spec__.name == "onnx_ops.runtime.native"


@pytest.mark.parametrize(("module", "name"), [("onnx_ops", "fuse"), ("onnx_ops.runtime", "Device")])
def test_star_and_dir(module, name):
    exec(f"from {module} import *", found := {})
    assert name in found and name in dir(sys.modules[module])


@pytest.mark.parametrize(
    "module", ["onnx_ops", "onnx_ops.graph", "onnx_ops.rewrites", "te_softmax"]
)
def test_other_names_are_still_missing(module):
    assert not hasattr(importlib.import_module(module), "nothing")
    with pytest.raises(ModuleNotFoundError):
        importlib.import_module(f"{module}.nothing")
