"""The nodes of a tuned model are as accurate as plain PyTorch, as kernels and as fallbacks."""

import pytest
import torch

import onnx_ops
from support import reference
from support.layers import LAYERS, Linear, model_of
from support.paths import open_session, run_bound, runs_hopper_kernels

ROWS = (1, 2, 3, 8, 9, 17, 32, 33, 48, 49, 64, 65, 128, 129, 700)
FOR_HOPPER = ["gelu", "relu", "gated", "gated-biased", "gated-joint", "stacked", "stacked-ragged"]
FOR_HOPPER += ["int4-stacked", "int8-gated", "int4-joint"]


def runner(layer, dtype, device, **changes):
    """The layer's constants, and a function of its other inputs."""
    constants = layer.constants(dtype)
    example = layer.rows(1, dtype) | constants
    result_type = layer.result(**example).dtype
    attributes = layer.attributes | {"overlaps": 1} | changes
    model = model_of([(layer.operator, example, attributes, result_type)])
    session = open_session(model, device, library=device == "cuda")
    batch, _, columns = layer.result(**example).shape

    def run(rows):
        tensors = [t.to(device) for t in (rows | constants).values()]
        count = tensors[0].shape[1]
        out = torch.full((batch, count, columns), torch.nan, dtype=result_type).to(device)
        run_bound(session, tensors, [out])
        return out.cpu()

    return constants, run


def check(layer, dtype, device, counts):
    constants, run = runner(layer, dtype, device)
    for count in counts:
        rows = layer.rows(count, dtype)
        tensors = rows | constants
        wide = dict(zip(tensors, reference.in_float64(list(tensors.values())), strict=True))
        plain = layer.result(**{name: t.to(device) for name, t in tensors.items()})
        reference.assert_accurate(run(rows), plain, layer.result(**wide))


@pytest.mark.gpu
@pytest.mark.parametrize("name", LAYERS)
def test_kernels(name, dtype):
    check(LAYERS[name], dtype, "cuda", ROWS)


@pytest.mark.gpu
@pytest.mark.parametrize("half", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("name", FOR_HOPPER)
def test_products_that_fill_the_gpu(name, half):
    before = onnx_ops.kernel_launches()["cuda_linear_sm90"]
    check(LAYERS[name], half, "cuda", (13001, 13440))
    assert onnx_ops.kernel_launches()["cuda_linear_sm90"] - before == 2 * runs_hopper_kernels()


@pytest.mark.parametrize("name", LAYERS)
def test_fallbacks(name):
    check(LAYERS[name], torch.float32, "cpu", (1, 9))


@pytest.mark.gpu
@pytest.mark.parametrize("name", LAYERS)
def test_whole_results(name, dtype):
    """For `scripts/sanitize` to watch: only our kernels run."""
    _, run = runner(LAYERS[name], dtype, "cuda")
    is_wide = name in ("unsplit", "int4-unsplit", "int8-wide") and dtype != torch.float32
    for count in (1, 3, 17, 64, *([200] if is_wide and runs_hopper_kernels() else [])):
        assert run(LAYERS[name].rows(count, dtype)).isfinite().all()


@pytest.mark.gpu
@pytest.mark.parametrize("name", [name for name in LAYERS if isinstance(LAYERS[name], Linear)])
def test_an_invariant_row_has_the_same_bits_among_any_others(name, dtype):
    _, run = runner(LAYERS[name], dtype, "cuda", invariant=1)
    rows = LAYERS[name].rows(150, dtype)
    together = run(rows)
    for part in (slice(1), slice(149, 150), slice(5, 14), slice(60, 90), slice(1, 66)):
        assert torch.equal(run({name: t[:, part] for name, t in rows.items()}), together[:, part])


@pytest.mark.gpu
@pytest.mark.parametrize("count", [2, 20, 100])
def test_a_row_that_is_not_finite_spoils_no_other(count, dtype):
    _, run = runner(LAYERS["ragged"], dtype, "cuda")
    rows = LAYERS["ragged"].rows(count, dtype)
    clean = run(rows)
    rows["x"][0, -1, 5] = torch.inf
    spoilt = run(rows)
    assert spoilt[0, -1].isnan().all() and torch.equal(spoilt[0, :-1], clean[0, :-1])


@pytest.mark.gpu
def test_a_position_with_no_angles():
    _, run = runner(LAYERS["rotate"], torch.float16, "cuda")
    rows = LAYERS["rotate"].rows(4, torch.float16)
    rows["positions"][0] = torch.tensor([-1, 49, 50, 2**62])
    assert run(rows)[0, :, 0].isnan().tolist() == [True, False, True, True]


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(3, 5), (3, 1), (1, 1)])
def test_indices_are_broadcast_to_the_residual(shape):
    layer = LAYERS["lookup-added"]
    tensors = layer.rows(5, torch.float32) | layer.constants(torch.float32)
    tensors["indices"] = torch.randint(50, shape)
    model = model_of([(layer.operator, tensors, {}, torch.float32)])
    feed = {f"x{i}": t.numpy() for i, t in enumerate(tensors.values())}
    (found,) = open_session(model, "cuda", library=True).run(None, feed)
    assert torch.equal(torch.from_numpy(found), layer.result(**tensors))


@pytest.mark.gpu
def test_an_index_out_of_range_reads_zeros():
    _, run = runner(LAYERS["lookup"], torch.float16, "cuda")
    found = run({"indices": torch.tensor([[-51, -50, 49, 50, 2**62, -(2**63)]])})
    assert found[0].any(1).tolist() == [False, True, True, False, False, False]


@pytest.mark.gpu
@pytest.mark.parametrize(("count", "kernel"), [(64, "few"), (65, "many")])
def test_the_rows_choose_the_kernel(count, kernel):
    _, run = runner(LAYERS["down"], torch.float16, "cuda")
    before = onnx_ops.kernel_launches()
    run(LAYERS["down"].rows(count, torch.float16))
    ran = [name for name, total in onnx_ops.kernel_launches().items() if total > before[name]]
    assert ran == [f"cuda_linear_{kernel}_rows"]


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("ragged", {"x": torch.ones(1, 1, 100)}, "a positive multiple of 8"),
        ("ragged", {"x": torch.ones(1, 1, 208)}, r"a weight has shape \[200, 136\]"),
        ("ragged", {"weight": torch.ones(200, 135)}, "135 columns"),
        ("ragged", {"weight": torch.ones(200)}, "a weight has shape"),
        ("ragged", {"bias": torch.ones(135)}, "bias has shape"),
        ("ragged", {"norm": torch.ones(3, 200)}, "norm has shape"),
        ("ragged", {"residual": torch.ones(1, 2, 136)}, "residual has shape"),
        ("gated", {"up": torch.ones(1032, 8)}, "a weight has shape"),
        ("lookup", {"table": torch.ones(50, 12)}, "a positive multiple of 8"),
        ("lookup", {"indices": torch.ones(1, 1)}, "indices is float32"),
        ("lookup-added", {"residual": torch.ones(3, 1, 8)}, "residual has shape"),
        ("lookup-int8", {"scales": torch.ones(50, 6)}, "scales has shape"),
        ("int8", {"weight_scales": torch.ones(6, 144)}, r"scales has shape \[6, 144\]"),
        ("int8", {"weight": torch.ones(200, 136, dtype=torch.int8)}, "a multiple of 16 bytes"),
        ("int4", {"weight_zeros": torch.ones(7, 160, dtype=torch.uint8)}, "zeros has shape"),
        ("norm-narrow", {"x": torch.ones(1, 8200), "norm": torch.ones(1, 8200)}, "at most 8192"),
        ("rotate", {"sources": torch.arange(4).int()}, "x has 4 heads"),
        ("rotate", {"x": torch.ones(1, 1, 40)}, "8 heads whose size is a multiple of 8"),
        ("gated-joint", {"weight": torch.ones(136, 24)}, "12 columns"),
        ("rotate", {"angles": torch.ones(50, 8)}, "a multiple of 16"),
        ("rotate", {"positions": torch.ones(1, 2).long()}, "positions has shape"),
    ],
)
def test_bad_inputs(name, changes, message):
    layer = LAYERS[name]
    tensors = layer.rows(1, torch.float32) | layer.constants(torch.float32) | changes
    model = model_of([(layer.operator, tensors, layer.attributes, torch.float32)])
    with pytest.raises(Exception, match=message):
        feed = {f"x{i}": t.numpy() for i, t in enumerate(tensors.values())}
        open_session(model, "cuda", library=True).run(None, feed)
