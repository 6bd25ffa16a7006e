"""`paged_attention` with int8 pages, on every path."""

import math

import pytest
import torch

import onnx_ops
import te_softmax
from support import accuracy
from support.paths import Path, export, open_session, run_bound
from support.problems import EXTRAS, QuantisedPagedAttention

MIXED = [(70, 1), (0, 0), (130, 110), (9, 3)]
PROBLEMS = {
    "decode": QuantisedPagedAttention(4, 2, 64, sequences=[(70, 1), (700, 1), (15, 1)], shared=1),
    "mixed": QuantisedPagedAttention(4, 2, 32, sequences=MIXED, tail=2, page_size=32),
    "odd": QuantisedPagedAttention(3, 1, 21, 5, sequences=MIXED, window=(20, 0), softcap=3.0),
    "extras": QuantisedPagedAttention(2, 2, 16, sequences=MIXED, **EXTRAS),
    "long": QuantisedPagedAttention(8, 2, 128, sequences=[(3000, 1), (129, 1)], page_size=64),
    "window": QuantisedPagedAttention(4, 1, 256, sequences=[(900, 2), (0, 1)], window=(300, 0)),
    "capped": QuantisedPagedAttention(
        2, 2, 80, 48, sequences=[(333, 1)] * 3, softcap=3.0, **EXTRAS
    ),
    "widest": QuantisedPagedAttention(1, 1, 512, sequences=[(5, 2)]),
}
KINDS = ["torch", "plain", "kernel", "standard", "fallback"]
ON_CUDA = [pytest.param(kind, "cuda", marks=pytest.mark.gpu) for kind in ("torch", "kernel")]
each_path = pytest.mark.parametrize(("kind", "device"), [*((k, "cpu") for k in KINDS), *ON_CUDA])


def check(problem, inputs, outputs):
    """The pages and the scales are exact, and attention over them is as accurate as ever."""
    accuracy.check([t.cpu() for t in outputs], *accuracy.expected(problem, inputs, "cpu"), caches=4)


@each_path
@pytest.mark.parametrize("name", PROBLEMS)
def test_every_path(name, kind, device, dtype):
    if dtype == torch.bfloat16 and kind in ("standard", "fallback"):
        pytest.skip("the CPU provider has few operators for bfloat16")
    problem = PROBLEMS[name]
    inputs = problem.inputs(dtype)
    check(problem, inputs, Path(kind, device)(problem.function(te_softmax), *inputs))


def test_random_calls(seed, device):
    torch.manual_seed(seed)

    def draw(*ends):
        return int(torch.randint(*ends, ()))

    sequences = [(draw(200), draw(40) if draw(2) else 1) for _ in range(draw(1, 5))]
    heads, window = draw(1, 3), (draw(100), 0) if draw(2) else None
    sizes = heads * draw(1, 4), heads, *(draw(1, 80) if seed % 4 else 16 * draw(1, 9) for _ in "kv")
    options = {"window": window, "page_size": 16 << draw(3), "invariant": seed % 3 == 0}
    problem = QuantisedPagedAttention(*sizes, sequences=sequences, **options)
    inputs = problem.inputs([torch.float32, torch.float16, torch.bfloat16][draw(3)])
    moved = [t.to(device) for t in inputs]
    # Every second element of a wider tensor
    spread = [torch.stack([t, t], -1)[..., 0] if seed % 2 else t.clone() for t in moved]
    check(problem, inputs, problem.function(te_softmax)(*spread))


def one_page(k):
    pages = [torch.zeros(1, 1, 16, k.shape[2], dtype=torch.int8) for _ in "kv"]
    scales = [torch.zeros(1, 1, 16, 1) for _ in "kv"]
    integers = torch.tensor([[0]]), torch.tensor([0]), torch.tensor([0, len(k)])
    return [torch.ones_like(k), k, k.clone(), *pages, *integers, *scales]


CALL = PROBLEMS["decode"].function(te_softmax)


@each_path
def test_how_a_row_is_rounded(kind, device):
    rows = [[254, 1, 3, -5], [0, 0, 0, 0], [1e-45, 0, 0, 0], [3e38, -3e38, 0, 1]]
    rows += [[1, math.inf, 0, 0], [1, math.nan, 2, 0]]
    out, pages, _, scales, _ = Path(kind, device)(CALL, *one_page(torch.tensor(rows)[:, None]))
    wanted = [[127, 0, 2, -2], [0] * 4, [0] * 4, [127, -127, 0, 0], [0] * 4, [0] * 4]
    assert pages[0, 0, :6].tolist() == wanted
    steps = torch.tensor([2, 0, 0, 3e38 / 127, math.nan, math.nan])
    torch.testing.assert_close(scales[0, 0, :6, 0], steps, equal_nan=True)
    assert out[4:].isnan().all()


def test_invariant_steps_have_the_bits_of_one_call(device):
    q, k, v, *rest = (t.to(device) for t in one_page(torch.randn(16, 1, 24)))
    call = PROBLEMS["decode"].function(te_softmax, invariant=True)
    whole = call(q, k, v, *(t.clone() for t in rest))[0]
    rest[4] = torch.tensor([0, 1], device=device)
    for n in range(16):
        rest[3] = torch.tensor([n], device=device)
        assert torch.equal(call(*(t[n : n + 1] for t in (q, k, v)), *rest)[0][0], whole[n])


@pytest.mark.parametrize("fused", [True, False])
def test_dynamo_exports_it_and_the_node_has_torchs_bits(fused):
    problem = PROBLEMS["extras"]
    inputs, function = problem.inputs(torch.float32), problem.function(te_softmax)
    session = open_session(export(function, inputs, fused=fused, dynamo=True), "cpu", library=fused)
    wanted = function(*(t.clone() for t in inputs))
    outputs = [torch.empty_like(t) for t in wanted]
    run_bound(session, inputs, outputs)
    check(problem, inputs, outputs)
    assert not fused or torch.equal(outputs[0], wanted[0])


def test_compiled():
    inputs = one_page(torch.randn(5, 1, 8))
    copies = [t.clone() for t in inputs]
    wanted = CALL(*copies)[0]
    assert torch.equal(torch.compile(CALL, backend="aot_eager", fullgraph=True)(*inputs)[0], wanted)
    torch.testing.assert_close(inputs, copies, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda _: {"k_scales": None, "v_scales": None}, "int8 pages go with both k_scales and"),
        (lambda _: {"k_scales": None}, "k_scales is a NoneType"),
        (lambda c: {"k_pages": c["k_pages"].float()}, "k_pages is float32; int8 pages go with"),
        (lambda c: {"v_pages": c["v_pages"].float()}, "v_pages is float32; expected int8"),
        (lambda c: {"v_scales": c["v_scales"].half()}, "v_scales is float16; expected float32"),
        (lambda c: {"k_scales": c["k_scales"][..., 0]}, r"expected \[1, 1, 16, 1\]"),
        (lambda c: {"k_pages": c["k_pages"][0]}, r"expected \[pages, key heads"),
        (lambda c: {"v_scales": c["k_scales"]}, "the same memory"),
        (lambda _: {"v_scales": torch.zeros(1).expand(1, 1, 16, 1)}, "share memory"),
        (lambda c: {"page_table": c["page_table"] + 1}, r"page_table\[0, 0\] is 1"),
    ],
)
def test_bad_arguments(change, message):
    names = "q k v k_pages v_pages page_table lengths cu_seqlens k_scales v_scales"
    call = dict(zip(names.split(), one_page(torch.randn(3, 1, 8)), strict=True))
    with pytest.raises((TypeError, ValueError), match=message):
        te_softmax.paged_attention(**call | change(call))
    assert not any(call[name].any() for name in call if name.endswith(("_pages", "_scales")))


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "widens"), [("decode", False), ("long", False), ("mixed", True)])
def test_a_step_on_cuda_reads_the_pages_as_they_are(name, widens):
    before = onnx_ops.kernel_launches()["cuda_widen_pages"]
    Path("torch", "cuda")(
        PROBLEMS[name].function(te_softmax), *PROBLEMS[name].inputs(torch.float16)
    )
    assert (onnx_ops.kernel_launches()["cuda_widen_pages"] > before) == widens


@pytest.mark.parametrize("name", PROBLEMS)
def test_whole_results(name, dtype, device):
    """For `scripts/sanitize` to watch: only our kernels run."""
    inputs = [t.to(device) for t in PROBLEMS[name].inputs(dtype)]
    assert PROBLEMS[name].function(te_softmax)(*inputs)[0].cpu().isfinite().all()
