"""torch may drop any private or deprecated name. We then do without it, or say what is missing."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

import te_softmax
from te_softmax._runtime import private

NAMES = [
    *re.findall(r'"(torch[\w.]*:[\w.]+)"', Path(private.__file__).read_text()),
    "torch.autograd.forward_ad:_current_level",
]
# torch's own code still uses these names, so they are gone only while te_softmax looks for them.
START = """
import io, pkgutil, sys, warnings
import onnx, pytest, torch, torch.onnx, torch._dynamo

with pytest.MonkeyPatch.context() as patch:
    for name in sys.argv[1:]:
        module, _, path = name.partition(":")
        *owners, attribute = path.split(".")
        owner = pkgutil.resolve_name(f"{module}:{'.'.join(owners)}")
        if owners:  # a method of a built-in type cannot be deleted, only hidden
            class Gone:
                def __get__(self, *_):
                    raise AttributeError
            patch.setattr(owner, attribute, Gone())
        else:
            patch.delattr(owner, attribute, raising=False)
    import te_softmax

class Model(torch.nn.Module):
    def forward(self, x):
        return te_softmax.attention(x, x, x)

x = torch.randn(1, 2, 3, 8, requires_grad=True)
"""
COMPUTES = """
sdpa = torch.nn.functional.scaled_dot_product_attention
for ours, theirs in [
    (te_softmax.softmax, lambda x: x.softmax(-1)),
    (lambda x: te_softmax.ScaledSoftmax.apply(x, 1.0), lambda x: x.softmax(-1)),
    (Model(), lambda x: sdpa(x, x, x)),
]:
    results = [(f(x), *torch.autograd.grad(f(x).square().sum(), x)) for f in (ours, theirs)]
    torch.testing.assert_close(*results)
    torch.testing.assert_close(torch.func.grad(lambda x: ours(x).square().sum())(x), results[1][1])
caches = torch.zeros(2, 1, 2, 4, 8)
out = te_softmax.cached_attention(x, x, x, *caches, torch.tensor([0]))
torch.testing.assert_close(out, sdpa(x, x, x, is_causal=True))
"""
EXPORTS = """
program = te_softmax.export(Model().eval(), (x,), dynamo=True, verbose=False)
assert "Attention" in [node.op_type for node in program.model.graph]
"""


def run(program, *names):
    command = [sys.executable, "-c", program, *names]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_without_any_of_them():
    refuses = """
with pytest.raises(RuntimeError, match="needs torch.utils._pytree.tree_map_only, which torch"):
    te_softmax.verify(Model(), "model.onnx", (x,))

from te_softmax.huggingface import masks
mask = masks.make_mask(batch_size=1, q_length=2, kv_length=2)
assert type(mask) is torch.Tensor and masks.rule_of(mask).window == (None, 0)
"""
    run(START + COMPUTES + EXPORTS + refuses, *NAMES)


def test_without_the_torchscript_exporter():
    blocks = """
import sys, torch.onnx
from torch.onnx._internal.torchscript_exporter import utils

del torch.onnx.register_custom_op_symbolic, torch.onnx.symbolic_helper, utils.export
sys.modules.update({name: None for name in sys.modules if name.startswith("torch.onnx.symbolic_")})
"""
    plain_export = """
assert not te_softmax._runtime.private.HAS_TORCHSCRIPT_EXPORTER
torch.onnx.export(Model().eval(), (x,), dynamo=True, verbose=False)
"""
    run(blocks + START + COMPUTES + EXPORTS + plain_export)


def test_a_lost_tracer_is_named(monkeypatch):
    monkeypatch.delattr("torch.onnx._internal.exporter._core.current_tracer")
    with pytest.raises(RuntimeError, match=r"needs torch\.onnx.*current_tracer, which torch"):
        private.dynamo_tracer()


@pytest.mark.parametrize(
    "pattern", [r"torch[\w.]*\._[a-zA-Z]", r"Tensor\._[a-z]", r"torch\.(jit|fx)", "symbolic_helper"]
)
def test_one_module_touches_them(pattern):
    sources = Path(te_softmax.__file__).parent.rglob("*.py")
    assert {path.name for path in sources if re.search(pattern, path.read_text())} == {"private.py"}
