"""Eager calls go round the dispatcher only where nobody could tell."""

from functools import partial

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode

import te_softmax
from support import reference
from support.problems import PROBLEMS


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        self.seen.append(operator.name())
        return operator(*arguments, **keywords or {})


@pytest.mark.parametrize("name", ["softmax-odd", "attention-everything"])
def test_dispatch_modes_see_what_eager_calls_go_round(name, device):
    function = PROBLEMS[name].function(te_softmax)
    inputs = [t.to(device) for t in PROBLEMS[name].inputs(torch.float32)]
    incoming = torch.randn_like(function(*inputs))
    with Recorder() as recorder:
        observed = reference.differentiated(function, inputs, incoming)
    operator = f"te_softmax_ops::{PROBLEMS[name].operator}"
    assert {operator, f"{operator}_backward"} <= set(recorder.seen)
    torch.testing.assert_close(reference.differentiated(function, inputs, incoming), observed)


def with_sinks_and_lse(module, x):
    out, lse = module.attention(x, x, x, sinks=torch.tensor([0.5, 2.0]), return_lse=True)
    return out * lse[..., None]


UNARY = {
    "softmax": (te_softmax.softmax, reference.softmax),
    "drop-in": (lambda x: te_softmax.ScaledSoftmax.apply(x, 1.0), reference.softmax),
    "attention": (lambda x: te_softmax.attention(x, x, x), lambda x: reference.attention(x, x, x)),
    "lse": (partial(with_sinks_and_lse, te_softmax), partial(with_sinks_and_lse, reference)),
}


def gradient(function, x, **keywords):
    x = x.detach().requires_grad_()
    return torch.autograd.grad(function(x), x, **keywords)[0]


def in_inference_mode(function, x):
    with torch.inference_mode(), torch.enable_grad():
        return function(x)


# Each passes the operator a tensor that is more, or less, than its memory.
USES = {
    "lazy negation": lambda f, x: f(torch._neg_view(x)),
    "lazy zeros": lambda f, x: gradient(lambda x: f(x).sgn().sum(), x),
    "batched gradients": lambda f, x: gradient(
        f, x, grad_outputs=torch.stack([x, -x]), is_grads_batched=True
    ),
    "vmap": lambda f, x: torch.vmap(f)(torch.stack([x, -x])),
    "func.grad": lambda f, x: torch.func.grad(lambda x: f(x).square().sum())(x),
    "per-sample gradients": lambda f, x: torch.vmap(torch.func.grad(lambda x: f(x).square().sum()))(
        torch.stack([x, -x])
    ),
    "inference mode": lambda f, x: in_inference_mode(f, x.detach().requires_grad_()),
}


@pytest.mark.filterwarnings("ignore:There is a performance drop")
@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("name", UNARY)
def test_unusual_tensors(name, use):
    x = torch.randn(1, 2, 5, 8)
    torch.testing.assert_close(*(USES[use](function, x) for function in UNARY[name]))


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("name", UNARY)
def test_what_is_unsupported_says_so(name):
    function, x = UNARY[name][0], torch.randn(1, 2, 5, 8)
    with pytest.raises(NotImplementedError, match="forward-mode"):
        torch.func.jvp(function, (x,), (x,))
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match=r"forward.mode"):
        function(forward_ad.make_dual(x, x))
    for odd in (x.to_sparse(), torch.nested.as_nested_tensor(x)):
        with pytest.raises(TypeError, match="nested or sparse"):
            function(odd)
    x.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="no memory behind it"):
        function(x)
