"""apex's fused multi-head attention."""

from types import SimpleNamespace

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

from support import reference
from support.paths import ORT_PATHS
from te_softmax import FMHA, FMHAFun, packed_attention


def fmha(heads=3, size=24, p=0.0):
    config = {"num_attention_heads": heads, "hidden_size": heads * size}
    return FMHA(SimpleNamespace(**config, attention_probs_dropout_prob=p))


def batch(*offsets, device="cpu", dtype=torch.float32):
    qkv = torch.randn(offsets[-1], 3 * 72, device=device).to(dtype)
    return qkv, torch.tensor(offsets, dtype=torch.int32, device=device)


@pytest.mark.parametrize("offsets", [(0, 600), (0, 17, 17, 150, 151, 280)])
def test_matches_plain_attention(offsets, device, dtype):
    def plain(qkv, offsets):
        q, k, v = qkv.view(-1, 3, 3, 24).unbind(1)
        return reference.packed_attention(q, k, v, offsets, offsets).flatten(1)

    inputs = batch(*offsets, device=device, dtype=dtype)
    incoming = torch.randn_like(inputs[0][:, :72])
    reference.assert_trains_accurately(lambda *t: fmha()(*t, 512), plain, inputs, incoming)


def test_dropout_only_while_training(device):
    inputs = batch(0, 30, 70, device=device)
    incoming = torch.randn(70, 72, device=device)

    def unfused(qkv, offsets):
        return packed_attention(*qkv.view(-1, 3, 3, 24).unbind(1), offsets, dropout_p=0.5).flatten(
            1
        )

    results = []
    for function in (lambda *t: fmha(p=0.5)(*t, 40, zero_tensors=True), unfused):
        torch.manual_seed(1)
        results.append(reference.differentiated(function, inputs, incoming))
    torch.testing.assert_close(*results, rtol=0, atol=0)
    assert torch.equal(fmha(p=0.5)(*inputs, 40, is_training=False), fmha()(*inputs, 40))


def test_gradient_is_written_packed():
    qkv = torch.randn(9, 3, 2, 8, requires_grad=True)
    out = FMHAFun.apply(qkv, torch.tensor([0, 4, 8]), 0.0, 4, True, False)
    with profile(activities=[ProfilerActivity.CPU]) as trace:
        (grad,) = torch.autograd.grad(out, qkv, out.detach())
    assert not {"aten::copy_", "aten::cat", "aten::add"} & {event.name for event in trace.events()}
    assert grad.shape == qkv.shape and grad[:8].all() and not grad[8].any()


def test_compile_and_autocast(device):
    torch.compiler.reset()
    inputs, incoming = batch(0, 30, 70, device=device), torch.randn(70, 72, device=device)
    results = []
    for module in (fmha(), torch.compile(fmha(), fullgraph=True)):
        with torch.autocast(device, torch.bfloat16):
            results.append(
                reference.differentiated(lambda *t, m=module: m(*t, 40), inputs, incoming)
            )
    assert [t.dtype for t in results[0]] == [torch.bfloat16, torch.float32]
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("path", ORT_PATHS)
def test_export(path, dynamo):
    def block(qkv, offsets):
        return fmha(p=0.1)(qkv, offsets, 512, is_training=False)

    dynamic = [{0: "tokens"}, {0: "offsets"}]
    run = path.prepare(block, batch(0, 3, 8), dynamo=dynamo, dynamic=dynamic, key="fmha")
    for inputs in (batch(0, 1), batch(0, 40, 41, 90)):
        torch.testing.assert_close(run(*inputs), block(*inputs))


@pytest.mark.parametrize("strict", [False, True])
def test_exported_program_still_trains(strict):
    inputs, incoming, module = batch(0, 3, 8), torch.randn(8, 72), fmha()
    exported = torch.export.export(module, (*inputs, 512), strict=strict).module()
    torch.testing.assert_close(
        *(
            reference.differentiated(lambda *t, m=m: m(*t, 512), inputs, incoming)
            for m in (exported, module)
        )
    )


def test_bad_input():
    with pytest.raises(ValueError, match=r"expected \[tokens, 216\]"):
        fmha()(torch.zeros(4, 432), torch.tensor([0, 4]), 4)
    with pytest.raises(ValueError, match="multiple of num_attention_heads, 3"):
        FMHA(SimpleNamespace(num_attention_heads=3, hidden_size=8, attention_probs_dropout_prob=0))
    with pytest.raises(ValueError, match=r"expected \[tokens, 3, heads, size\]"):
        FMHAFun.apply(torch.zeros(4, 2, 1, 8), torch.tensor([0, 4]), 0.0, 4, True, False)
