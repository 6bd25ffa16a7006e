"""The Transformer Engine, Megatron and MLPerf BERT classes."""

import copy
import enum
import math

import onnx
import pytest
import torch

import onnx_ops
import te_softmax
from support import reference
from support.paths import ORT_PATHS, Path, Wrapped, export
from te_softmax import FusedScaleMaskSoftmax, attention_mask_func
from te_softmax.compat import megatron

SLICE_LIMIT = "NVTE_ONNX_KVCACHE_MAX_SEQ_LEN"
LENGTHS = torch.tensor([3, 0, 6], dtype=torch.int32)


def fill_in_place(scores, mask):
    return scores.add_(mask) if mask.is_floating_point() else scores.masked_fill_(mask, -2.0)


def engine(mask_type, mask_func=attention_mask_func, **keywords):
    return lambda: Bound(FusedScaleMaskSoftmax(mask_func, **keywords), mask_type, 0.3)


def mega(mask_type, fusion=True, mask_func=attention_mask_func, **keywords):
    return lambda: megatron.FusedScaleMaskSoftmax(
        False, False, mask_type, fusion, mask_func, True, 0.3, **keywords
    )


def function(call):
    return lambda: Wrapped(call)


class Bound(torch.nn.Module):
    def __init__(self, module, *arguments):
        super().__init__()
        self.module, self.arguments = module, arguments

    def forward(self, *inputs):
        return self.module(*inputs, *self.arguments)


def meaning(masked=False, **options):
    return lambda x, hidden: reference.softmax(x, ~hidden if masked else None, scale=0.3, **options)


def filled(x, hidden):
    return reference.softmax((x * 0.3).masked_fill(hidden, -2.0))


def top_left_but_for_one_query(x, hidden):
    return meaning(True, causal=x.shape[2] > 1, align="top_left")(x, hidden)


TheirMaskType = enum.Enum("AttnMaskType", ["padding", "causal"])

# name: (makes a module of (scores, hidden), its meaning)
DENSE = {
    "ScaledSoftmax": (function(lambda x, _: te_softmax.ScaledSoftmax.apply(x, 0.3)), meaning()),
    "ScaledMaskedSoftmax": (
        function(lambda x, m: te_softmax.ScaledMaskedSoftmax.apply(x, m, 0.3)),
        meaning(True),
    ),
    "ScaledUpperTriangMaskedSoftmax": (
        function(
            lambda x, _: te_softmax.ScaledUpperTriangMaskedSoftmax.apply(
                x.flatten(0, 1), 0.3
            ).view_as(x)
        ),
        meaning(causal=True, align="top_left"),
    ),
    "ScaledAlignedCausalMaskedSoftmax": (
        function(lambda x, _: te_softmax.ScaledAlignedCausalMaskedSoftmax.apply(x, 0.3)),
        meaning(causal=True),
    ),
    "no_mask": (engine("no_mask"), meaning()),
    "causal": (engine("causal"), meaning(causal=True)),
    "causal_bottom_right": (engine("causal_bottom_right"), meaning(causal=True)),
    "padding": (engine("padding", fill_in_place), meaning(True)),
    "padding_causal": (engine("padding_causal"), meaning(True, causal=True)),
    "padding_causal_bottom_right": (
        engine("padding_causal_bottom_right"),
        meaning(True, causal=True),
    ),
    "arbitrary": (engine("arbitrary"), meaning(True)),
    "arbitrary with mask_func": (engine("arbitrary", fill_in_place), filled),
    "causal in 1.10": (engine("causal", version="1.10"), top_left_but_for_one_query),
    "causal in 2.0": (
        engine("causal", version="2.0"),
        meaning(True, causal=True, align="top_left"),
    ),
    "megatron padding": (mega(TheirMaskType.padding), meaning(True)),
    "megatron causal": (mega(TheirMaskType.causal), meaning(True, causal=True)),
    "megatron unfused": (mega(megatron.AttnMaskType.padding, False, fill_in_place), filled),
    "megatron window": (mega("causal", window_size=(2, 0)), meaning(True, window=(2, 0))),
}


def dense_inputs(batch=2, queries=5, keys=7):
    hidden = torch.rand(batch, 1, queries, keys) < 0.3
    hidden[0, 0, 0] = True
    return torch.randn(batch, 3, queries, keys), hidden


def check_with_gradient(module, truth, x, *others):
    grad, results = torch.randn_like(x), []
    for run, leaf in ((module, x), (truth, x), (truth, x.double())):
        before, leaf = leaf.clone(), leaf.clone().requires_grad_()
        out = run(leaf, *others)
        results.append((out.detach(), *torch.autograd.grad(out, leaf, grad.to(out.dtype))))
        assert torch.equal(leaf, before)
    for factor, triple in zip((2, 3), zip(*results, strict=True), strict=True):
        reference.assert_accurate(*triple, factor)


@pytest.mark.parametrize("fusion", ["1", "0"])
@pytest.mark.parametrize("name", DENSE)
def test_values_and_gradients(name, fusion, device, dtype, monkeypatch):
    monkeypatch.setenv("NVTE_MASKED_SOFTMAX_FUSION", fusion)
    (make, truth), (x, hidden) = DENSE[name], dense_inputs()
    before = onnx_ops.kernel_launches()
    check_with_gradient(make(), truth, x.to(device, dtype), hidden.to(device))
    plain = name == "megatron unfused" or (
        fusion == "0" and not name.startswith(("Scaled", "megatron"))
    )
    assert (onnx_ops.kernel_launches() == before) == plain


@pytest.mark.parametrize("name", DENSE)
def test_export(name, dynamo):
    make, truth = DENSE[name]
    dynamic = [{0: "batch", 2: "queries", 3: "keys"}] * 2
    for kind in (
        ("standard", "fallback")
        if name == "megatron unfused"
        else ("standard", "fallback", "kernel")
    ):
        run = Path(kind, "cpu").prepare(make(), dense_inputs(), dynamo=dynamo, dynamic=dynamic)
        for shape in [(1, 9, 9), (3, 4, 11), (2, 1, 6)]:
            inputs = dense_inputs(*shape)
            torch.testing.assert_close(run(*inputs), truth(*inputs))


@pytest.mark.parametrize(
    "name", ["ScaledMaskedSoftmax", "padding_causal", "causal in 1.10", "megatron causal"]
)
def test_compile(name):
    torch.compiler.reset()
    make, truth = DENSE[name]
    check_with_gradient(
        torch.compile(make(), fullgraph=True, backend="aot_eager"), truth, *dense_inputs()
    )


def test_floating_point_mask_goes_through_mask_func():
    x, bias = torch.randn(2, 3, 5, 7), torch.randn(2, 1, 5, 7)
    for module in (
        engine("padding_causal", fill_in_place)(),
        mega("causal", True, fill_in_place)(),
    ):
        torch.testing.assert_close(
            module(x, bias), reference.softmax(x, scale=0.3, bias=bias, causal=True)
        )


CAUSAL_TYPES = ("causal", "causal_bottom_right", "padding_causal", "padding_causal_bottom_right")
# For each of those, the keys that two queries see, and then a single one, if the mask hides key 1.
UP_TO_1_8 = ("1110 1111 1111", "1110 1111 1111", "1010 1011 1011", "1010 1011 1011")
FROM_1_11 = ("1000 1000 1000", "1010 1011 1011", "1011 1011 1011", "1011 1011 1011")
SEEN = {
    None: UP_TO_1_8,
    "1.2": UP_TO_1_8,
    "1.8": UP_TO_1_8,
    "1.9.0.post1": ("1000 1100 1111", "1110 1111 1111", "1000 1100 1111", "1110 1111 1111"),
    "1.10": ("1000 1000 1011", *FROM_1_11[1:]),
    "1.11.0": FROM_1_11,
    "2.0": FROM_1_11,
    "2.21.0+abc123": FROM_1_11,
}


@pytest.mark.parametrize("fusion", ["1", "0"])
@pytest.mark.parametrize("version", SEEN)
def test_each_release_has_its_own_meaning(version, fusion, monkeypatch):
    monkeypatch.setenv("NVTE_MASKED_SOFTMAX_FUSION", fusion)
    keywords = {"version": version} if version else {}
    module = FusedScaleMaskSoftmax(attention_mask_func, **keywords)
    hidden = torch.tensor([False, True, False, False]).view(1, 1, 1, 4)
    wanted = dict(zip(CAUSAL_TYPES, SEEN[version], strict=True))
    wanted |= {"no_mask": "1111 " * 3, "padding": "1011 " * 3, "arbitrary": "1011 " * 3}
    for mask_type, rows in wanted.items():
        seen = torch.tensor([[float(digit) for digit in row] for row in rows.split()])
        outs = [module(torch.zeros(1, 1, n, 4), hidden, mask_type)[0, 0] for n in (2, 1)]
        torch.testing.assert_close(torch.cat(outs), seen / seen.sum(1, keepdim=True), msg=mask_type)


def test_from_1_10_causal_reads_any_mask_as_boolean():
    x, hidden = dense_inputs()
    torch.testing.assert_close(
        engine("causal_bottom_right", fill_in_place, version="1.10")()(x, hidden * 0.5),
        meaning(True, causal=True)(x, hidden),
    )


@pytest.mark.parametrize("version", ["latest", "", "0.13", 1.10])
def test_bad_version(version):
    with pytest.raises((TypeError, ValueError), match=f"version is {version!r}; expected a"):
        FusedScaleMaskSoftmax(attention_mask_func, version=version)


def test_slice_of_the_triangle_never_replaces_top_left(monkeypatch):
    monkeypatch.setenv(SLICE_LIMIT, "16")
    inputs = dense_inputs()
    with pytest.raises(ValueError, match="unset the variable, or use 'causal_bottom_right'"):
        export(engine("causal", version="1.13")(), inputs, fused=True, dynamo=False)
    make, truth = DENSE["causal in 2.0"]
    torch.testing.assert_close(Path("kernel", "cpu")(make(), *inputs), truth(*inputs))


def test_hidden_keys_get_nothing_at_very_low_scores():
    x = torch.tensor([[[[-20000.0, 0], [0, 0]]]])
    assert FusedScaleMaskSoftmax(attention_mask_func)(x, None, "causal").tolist() == [
        [[[1, 0], [0.5, 0.5]]]
    ]


def test_engine_helpers():
    module, (x, hidden) = FusedScaleMaskSoftmax(attention_mask_func), dense_inputs()
    out = module(x, hidden, "padding_causal", 0.5)
    assert module.is_kernel_available(hidden, 1, 1, 3, 100003)
    assert not module.is_kernel_available(hidden.float(), 2, 3, 5, 7)
    assert torch.equal(module.forward_fused_softmax(x, hidden, 0.5), out)
    torch.testing.assert_close(module.forward_torch_softmax(x, hidden, 0.5), out)
    assert [module.get_batch_per_block(n) for n in (16, 17, 128, 129)] == [16, 8, 8, 4]
    assert attention_mask_func(x, hidden)[0, 0, 0, 0] == -math.inf
    with te_softmax.onnx_export(True):
        assert te_softmax.is_in_onnx_export_mode()
        assert torch.equal(module(x, hidden, "padding_causal", 0.5), out)
    assert not te_softmax.is_in_onnx_export_mode()


def test_bad_arguments(monkeypatch):
    with pytest.raises(ValueError, match="'future'; expected one of no_mask"):
        engine("future")()(*dense_inputs())
    with pytest.raises(ValueError, match=r"expected \[batch, heads"):
        engine("causal")()(torch.zeros(2, 2), None)
    with pytest.raises(ValueError, match="both set"):
        megatron.FusedScaleMaskSoftmax(True, True, "causal", True, attention_mask_func, True, None)
    with pytest.raises(ValueError, match="batch is 4"):
        te_softmax.FastSoftmax()(torch.zeros(45), 4, LENGTHS, 1)
    monkeypatch.setenv(SLICE_LIMIT, "many")
    with pytest.raises(ValueError, match=f"{SLICE_LIMIT} is 'many'"):
        engine("causal")()


def test_megatron_softmax_offset():
    x, offset = torch.randn(2, 3, 5, 5), torch.randn(3)
    weights = (x * 0.3).exp().tril()
    wanted = weights / (weights.sum(-1, keepdim=True) + offset.exp().view(3, 1, 1))
    torch.testing.assert_close(mega("causal")()(x, None, offset), wanted)


def test_fp32_compute():
    class Exp(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, scale):
            return (x.float() * scale).exp().to(x.dtype)

        @staticmethod
        @te_softmax.fp32_compute
        def symbolic(g, x, scale):
            return g.op("Exp", g.op("Mul", x, g.op("Constant", value_t=torch.tensor(scale))))

    x = torch.randn(2, 3).bfloat16()
    torch.testing.assert_close(
        Path("standard", "cpu")(lambda x: Exp.apply(x, 0.3), x), Exp.apply(x, 0.3)
    )


@pytest.mark.parametrize("kind", ["standard", "kernel"])
def test_function_with_a_computed_scale(kind, dynamo):
    def call(x):
        return te_softmax.ScaledSoftmax.apply(x, x.size(-1) ** -0.5)

    x = torch.randn(2, 3, 24)
    torch.testing.assert_close(
        Path(kind, "cpu").prepare(call, [x], dynamo=dynamo, dynamic=[{1: "rows"}])(x), call(x)
    )


class TwoLayers(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first = FusedScaleMaskSoftmax(attention_mask_func)
        self.second = copy.deepcopy(self.first)

    def forward(self, x, hidden):
        return self.second(self.first(x, None, "causal", 0.3), hidden, "padding_causal")


@pytest.mark.parametrize("limit", [0, 40])
@pytest.mark.parametrize("path", ORT_PATHS)
def test_one_graph_for_prompt_chunk_and_token(path, limit, dynamo, monkeypatch):
    monkeypatch.setenv(SLICE_LIMIT, str(limit))
    model, dynamic = TwoLayers(), [{2: "queries", 3: "keys"}] * 2
    run = path.prepare(model, dense_inputs(2, 1, 3), dynamo=dynamo, dynamic=dynamic)
    for queries, keys in [(9, 9), (4, 13), (1, 14), (1, 40), (40, 40), (1, 1)]:
        inputs = dense_inputs(2, queries, keys)
        torch.testing.assert_close(run(*inputs), model(*inputs))
    for queries, keys in [(1, 41), (2, 41), (41, 41), (41, 40), (3, 90)]:
        inputs = dense_inputs(2, queries, keys)
        if limit:
            with pytest.raises(Exception, match="Reshape"):
                run(*inputs)
        else:
            torch.testing.assert_close(run(*inputs), model(*inputs))


@pytest.mark.parametrize("fused", [False, True])
def test_layers_share_one_triangle(fused, dynamo, monkeypatch):
    monkeypatch.setenv(SLICE_LIMIT, "300")
    model = TwoLayers().half().float()
    assert model.first.onnx_causal_mask is model.second.onnx_causal_mask and not model.state_dict()
    file = export(
        model, dense_inputs(), fused=fused, dynamo=dynamo, dynamic=[{2: "queries", 3: "keys"}] * 2
    )
    types = {node.op_type for node in onnx.load_from_string(file).graph.node}
    assert 300**2 < len(file) < 2 * 300**2 and "Slice" in types and "Trilu" not in types
    too_long = dense_inputs(1, 1, 301)
    with pytest.raises(Exception, match=f"{SLICE_LIMIT}=300|Reshape"):
        Path("kernel" if fused else "standard", "cpu").prepare(model, too_long, dynamo=dynamo)(
            *too_long
        )


def packed_truth(x, key_bias, lengths=LENGTHS):
    return reference.packed_softmax(x, lengths, 2, key_bias)


PACKED = {
    "FastSoftmax": (
        lambda x, _, n=LENGTHS: te_softmax.FastSoftmax()(x, n.shape[0], n, 2),
        lambda x, _, n=LENGTHS: packed_truth(x, None, n),
    ),
    "FastMaskSoftmax": (
        lambda x, b, n=LENGTHS: te_softmax.FastMaskSoftmax(-1, False, False)(
            x, b, n.shape[0], n, 2
        ),
        packed_truth,
    ),
    "FastMaskSoftmaxDropout in eval": (
        lambda x, b, n=LENGTHS: te_softmax.FastMaskSoftmaxDropout(dropout_prob=0.5)(
            x, b, n.shape[0], n, 2, False
        ),
        packed_truth,
    ),
    "FastMaskSoftmaxDropout of None": (
        lambda x, b, n=LENGTHS: te_softmax.FastMaskSoftmaxDropout()(x, b, n.shape[0], n, 2, True),
        packed_truth,
    ),
}


def packed_inputs(lengths=LENGTHS):
    return torch.randn(2 * int((lengths**2).sum())), torch.randn(int(lengths.sum())), lengths


@pytest.mark.parametrize("name", PACKED)
def test_mlperf(name, device, dtype):
    check_with_gradient(*PACKED[name], *(t.to(device, dtype) for t in packed_inputs()[:2]))


def test_mlperf_ignores_lengths_past_the_batch(path):
    x, _, lengths = packed_inputs()
    spare = torch.cat([lengths, lengths])
    out = path(lambda x, n: te_softmax.FastSoftmax()(x, 3, n, 2), x, spare)
    torch.testing.assert_close(out, packed_truth(x, None))


def test_functions_on_a_device_without_kernels(monkeypatch):
    monkeypatch.setattr("te_softmax.functional.has_kernels", lambda _: False)
    make, truth = DENSE["ScaledMaskedSoftmax"]
    before = onnx_ops.kernel_launches()
    check_with_gradient(make(), truth, *dense_inputs())
    check_with_gradient(*PACKED["FastMaskSoftmax"], *packed_inputs()[:2])
    assert onnx_ops.kernel_launches() == before


def test_mlperf_dropout_and_mask_gradient(device):
    x, bias = (t.to(device).requires_grad_() for t in packed_inputs()[:2])
    out = te_softmax.FastMaskSoftmaxDropoutFunction.apply(
        x, bias, -1, 3, LENGTHS, 2, 0.5, True, True, None, True
    )
    wanted, grad = packed_truth(x, bias) * (out != 0) * 2, torch.randn_like(x)
    assert 20 < (out == 0).sum() < 70
    torch.testing.assert_close(out, wanted)
    torch.testing.assert_close(*(torch.autograd.grad(y, (x, bias), grad) for y in (out, wanted)))


@pytest.mark.parametrize("kind", ["standard", "fallback", "kernel"])
@pytest.mark.parametrize("name", list(PACKED)[:3])
def test_mlperf_export(name, kind, dynamo, device):
    call, truth = PACKED[name]
    run = Path(kind, device).prepare(
        call, packed_inputs(), dynamo=dynamo, dynamic=[{0: "scores"}, {0: "keys"}, {0: "batch"}]
    )
    inputs = packed_inputs(torch.tensor([9, 1, 0, 4, 2], dtype=torch.int32))
    torch.testing.assert_close(run(*inputs), truth(*inputs))


@pytest.mark.gpu
def test_mlperf_timers():
    module, x = te_softmax.FastSoftmax(timer=True), packed_inputs()[0].cuda().requires_grad_()
    module(x, 3, LENGTHS, 2).sum().backward()
    torch.cuda.synchronize()
    for part in ("fprop", "dgrad"):
        assert module.timers[f"start_{part}"].elapsed_time(module.timers[f"stop_{part}"]) > 0


def test_training_follows_plain_pytorch(device, monkeypatch):
    curves = []
    for fusion in "10":
        monkeypatch.setenv("NVTE_MASKED_SOFTMAX_FUSION", fusion)
        torch.manual_seed(0)
        project, softmax = (
            torch.nn.Linear(8, 8).to(device),
            FusedScaleMaskSoftmax(attention_mask_func),
        )
        optimiser, x = (
            torch.optim.SGD(project.parameters(), 2.0),
            torch.randn(4, 2, 12, 8, device=device),
        )
        losses = []
        for _ in range(30):
            losses.append(
                (softmax(project(x) @ x.mT, None, "causal", 0.35) @ x - x).square().mean()
            )
            optimiser.zero_grad()
            losses[-1].backward()
            optimiser.step()
        curves.append(torch.stack(losses).detach())
    assert curves[0][-1] < curves[0][0] / 3
    torch.testing.assert_close(*curves, rtol=1e-4, atol=0)
