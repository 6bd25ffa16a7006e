"""Softmax beside a plain copy of the same tensor, of 256 MB or more. Times are in microseconds."""

import io
import math
import random
from statistics import geometric_mean
from typing import Any

import onnx
import torch
from onnx import helper

import onnx_ops
import te_softmax
from harness.report import Report
from harness.sessions import bound_run
from harness.timing import Call, device_us, wall_us

WIDTHS = (128, 129, 161, 256, 512, 1001, 1024, 1281, 2048, 3000, 4096, 8192, 16384)
ELEMENTS = 2**27
SCALE = 0.125


class Causal(torch.nn.Module):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return te_softmax.softmax(x, scale=SCALE, causal=True)


def shortest_graph(exported: onnx.ModelProto, width: int) -> bytes:
    """The least that standard operators can do: a constant mask, and no care for empty rows."""
    graph = exported.graph
    nodes = [
        helper.make_node("Cast", ["x"], ["wide"], to=onnx.TensorProto.FLOAT),
        helper.make_node("Mul", ["wide", "scale"], ["scaled"]),
        helper.make_node("Where", ["future", "hidden", "scaled"], ["masked"]),
        helper.make_node("Softmax", ["masked"], ["weights"]),
        helper.make_node("Cast", ["weights"], ["y"], to=graph.input[0].type.tensor_type.elem_type),
    ]
    constants = {
        "scale": torch.tensor(SCALE),
        "hidden": torch.tensor(-math.inf),
        "future": torch.ones(width, width, dtype=torch.bool).triu(1),
    }
    initializers = [onnx.numpy_helper.from_array(t.numpy(), name) for name, t in constants.items()]
    short = helper.make_graph(nodes, "shortest", graph.input, graph.output, initializers)
    return helper.make_model(
        short, ir_version=10, opset_imports=[helper.make_opsetid("", 18)]
    ).SerializeToString()


def in_ort(x: torch.Tensor, y: torch.Tensor) -> dict[str, Call]:
    file = io.BytesIO()
    te_softmax.export(
        Causal().eval(),
        (x[:1, :1, :2, :2].cpu(),),
        file,
        dynamo=False,
        input_names=["x"],
        output_names=["y"],
        dynamic_axes={name: dict(enumerate("bhqk")) for name in "xy"},
    )
    model = file.getvalue()
    sessions = {
        "ort-causal": onnx_ops.session(model, device="cuda"),
        "ort-standard": onnx_ops.session(model, device="cuda", fused=False),
        "ort-shortest": onnx_ops.session(
            shortest_graph(onnx.load_from_string(model), x.shape[-1]), device="cuda", fused=False
        ),
    }
    return {name: bound_run(session, {"x": x}, {"y": y}) for name, session in sessions.items()}


def backward(x: torch.Tensor, grad: torch.Tensor, causal: bool) -> Call:
    x = x.detach().requires_grad_()
    out = te_softmax.softmax(x, scale=SCALE, causal=causal)
    return lambda: torch.autograd.grad(out, x, grad, retain_graph=True)[0]


def check(out: Any, x: torch.Tensor, added: Any = 0.0, grad: torch.Tensor | None = None) -> None:
    """`out` is the softmax of `x` plus `added`, or its gradient."""
    scores = x.detach().float().requires_grad_()
    wanted = (scores * SCALE + added).softmax(-1)
    if grad is not None:
        (wanted,) = torch.autograd.grad(wanted, scores, grad.float())
    # The smallest weights are subnormal in float16, so the error is measured against the largest.
    atol = 2 * max(torch.finfo(x.dtype).eps, 1e-5) * float(wanted.detach().abs().max()) + 2**-24
    torch.testing.assert_close(out.detach().float(), wanted.detach(), atol=atol, rtol=0)


def heads_for(width: int) -> int:
    return min(max(ELEMENTS // (8 * width**2), 1), 16)


def dense(width: int, dtype: torch.dtype) -> dict[str, float]:
    heads = heads_for(width)
    batch = math.ceil(ELEMENTS / (heads * width**2))
    x = torch.randn(batch, heads, width, width, dtype=dtype, device="cuda")
    y, grad = torch.empty_like(x), torch.randn_like(x)
    mask = torch.arange(width, device="cuda") < torch.randint(
        width // 2, width, (batch, 1, 1, 1), device="cuda"
    )
    calls: dict[str, Call] = {
        "copy": lambda: y.copy_(x),
        "forward": lambda: te_softmax.softmax(x, scale=SCALE),
        "masked": lambda: te_softmax.softmax(x, mask, scale=SCALE),
        "causal": lambda: te_softmax.softmax(x, scale=SCALE, causal=True),
        "dropout": lambda: te_softmax.softmax(x, scale=SCALE, dropout_p=0.1),
        "backward": backward(x, grad, causal=False),
        "causal-backward": backward(x, grad, causal=True),
        "torch": lambda: x.softmax(-1),
    }
    future = x.new_full((width, width), -math.inf).triu(1)
    for name, added in (("forward", 0.0), ("masked", mask.log()), ("causal", future)):
        check(calls[name](), x, added)
    for name, added in (("backward", 0.0), ("causal-backward", future)):
        check(calls[name](), x, added, grad)
    for name, call in ({} if dtype == torch.float32 else in_ort(x, y)).items():
        calls[name] = call
        y.zero_()
        torch.cuda.synchronize()
        call()
        check(y, x, future)
    return device_us(calls, repeats=7)


def packed(width: int, dtype: torch.dtype) -> dict[str, float]:
    """Lengths are drawn evenly from a quarter of the width to all of it."""
    heads, draw, lengths = heads_for(width), random.Random(width), [width]
    while heads * sum(n * n for n in lengths) < ELEMENTS or len(lengths) < 3:
        lengths.append(draw.randint(width // 4, width))
    x = torch.randn(
        heads * sum(n * n for n in lengths), dtype=dtype, device="cuda", requires_grad=True
    )
    y, grad, seqlens = (
        torch.empty_like(x),
        torch.randn_like(x),
        torch.tensor(lengths, device="cuda"),
    )
    key_bias = torch.randn(sum(lengths), dtype=dtype, device="cuda")
    out = te_softmax.packed_softmax(x, seqlens, heads, scale=SCALE)
    calls: dict[str, Call] = {
        "copy": lambda: y.copy_(x.detach()),
        "packed": lambda: te_softmax.packed_softmax(x, seqlens, heads, scale=SCALE),
        "packed-biased": lambda: te_softmax.packed_softmax(
            x, seqlens, heads, key_bias, scale=SCALE
        ),
        "packed-backward": lambda: torch.autograd.grad(out, x, grad, retain_graph=True)[0],
    }

    def first(flat: Any) -> torch.Tensor:
        return flat[: heads * width**2].view(heads, width, width)

    check(first(calls["packed"]()), first(x))
    check(first(calls["packed-biased"]()), first(x), key_bias[:width])
    check(first(calls["packed-backward"]()), first(x), grad=first(grad))
    return device_us(calls, repeats=7)


def host(requires_grad: bool) -> dict[str, float]:
    """Wall-clock time per eager call on a tensor so small that the GPU is never waited for."""
    x = torch.randn(1, 2, 16, 16, dtype=torch.float16, device="cuda", requires_grad=requires_grad)
    hidden = torch.rand(1, 1, 1, 16, device="cuda") < 0.2
    kept = ~hidden
    module = te_softmax.FusedScaleMaskSoftmax(te_softmax.attention_mask_func)
    calls: dict[str, Call] = {
        "masked": lambda: te_softmax.softmax(x, kept, scale=SCALE),
        "module": lambda: module(x, hidden, "padding", SCALE),
        "function": lambda: te_softmax.ScaledMaskedSoftmax.apply(x, hidden, SCALE),
        "torch-masked": lambda: (x * SCALE).masked_fill(hidden, -math.inf).softmax(-1),
        "torch-masked-fp32": lambda: (
            (x.float() * SCALE).masked_fill(hidden, -math.inf).softmax(-1).half()
        ),
        "scaled": lambda: te_softmax.softmax(x, scale=SCALE),
        "torch-scaled": lambda: (x * SCALE).softmax(-1),
        "torch-scaled-fp32": lambda: (x.float() * SCALE).softmax(-1).half(),
    }
    return wall_us(calls, repeats=2000)


def summarise(rows: list[dict[str, float]]) -> None:
    def show(label: str, ratios: list[float]) -> None:
        print(f"  {label:<36}mean {geometric_mean(ratios):5.2f}  least {min(ratios):5.2f}")

    for name in rows[0]:
        if name in ("ort-standard", "ort-shortest"):
            show(f"ort-causal over {name}", [t[name] / t["ort-causal"] for t in rows])
        elif name != "copy":
            # A copy makes two. Dropout also writes the weights that the backward pass needs.
            passes = 3 if name.endswith(("backward", "dropout")) else 2
            show(f"{name} over copy", [t["copy"] * passes / 2 / t[name] for t in rows])


def main() -> None:
    report = Report(__doc__, torch.cuda.get_device_name())
    # First, since the profiler leaves every later launch slower.
    report.add("host", host(False))
    report.add("host with autograd", host(True))
    for dtype in (torch.float16, torch.bfloat16, torch.float32):
        for measure in (dense, packed):
            rows = []
            for width in WIDTHS:
                rows.append(measure(width, dtype))
                report.add(
                    f"{measure.__name__} {str(dtype).removeprefix('torch.')} {width}", rows[-1]
                )
            summarise(rows)


if __name__ == "__main__":
    main()
