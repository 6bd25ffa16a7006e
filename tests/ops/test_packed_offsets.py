"""The packed operators, given offsets or lengths that do not fit their tensors."""

import pytest
import torch

from support.cases import (
    NAN,
    T,
    close,
    in_fp32_and_fp16,
    packed,
    probe,
)
from support.paths import Path
from te_softmax import packed_attention, packed_softmax


@pytest.mark.parametrize("kind", ["torch", "plain", "kernel", "standard", "fallback"])
def test_bad_offsets_are_an_error_on_the_cpu(kind):
    inputs, good = packed(*probe(5, 1, 2, 3, 4, 5)), T([0, 2, 5])
    run = Path(kind, "cpu").prepare(packed_attention, [*inputs, good, good.clone()])
    for bad in (T([1, 2, 5]), T([0, 4, 2]), T([0, 2, 6]), T([-1, 2, 5])):
        for offsets in ((bad, good), (good, bad)):
            with pytest.raises(Exception, match=r"cu_seqlens_|Reshape|split"):
                run(*inputs, *offsets)


@pytest.mark.gpu
@in_fp32_and_fp16
def test_bad_offsets_stay_in_bounds(dtype):
    for offsets in ([0, 900, 4], [-5, 2**62, 300], [200, 100, 0], [7, 7, -(2**62)]):
        memory = torch.full((3, 900, 2, 8), NAN, dtype=dtype, device="cuda")
        memory[:, 300:600] = 1
        q, k, v = memory[:, 300:600].requires_grad_()
        out = packed_attention(q, k, v, T([0, 100, 300], device="cuda"), T(offsets, device="cuda"))
        assert out.isfinite().all()
        assert torch.autograd.grad(out.sum(), q)[0].isfinite().all()
        packed_attention(q, k, v, T(offsets, device="cuda")).sum().backward()
        torch.cuda.synchronize()


@in_fp32_and_fp16
def test_packed_tail_is_never_read_or_left_unwritten(device, dtype):
    x = torch.zeros(7, dtype=dtype, device=device)
    for lengths, wanted in [
        ([2], [0.5] * 4 + [NAN] * 3),
        ([1, 9], [1] + [NAN] * 6),
        ([2**62, 1], NAN),
    ]:
        with pytest.raises(ValueError, match="scores has 7 elements"):
            packed_softmax(x, lengths, 1)
        if device == "cuda":
            close(packed_softmax(x, T(lengths, device=device), 1).cpu(), wanted)
