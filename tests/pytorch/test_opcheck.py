"""Every registered operator passes `torch.library.opcheck`."""

import pytest
import torch

OPS = torch.ops.te_softmax_ops


def operator_calls(device):
    def new(*shape, grad=True):
        return torch.randn(shape, device=device, requires_grad=grad)

    mask, seed = new(5, 7, grad=False) > -1, torch.tensor([7], device=device)
    seqlens, lengths = torch.tensor([2, 3], device=device), torch.tensor([1, 0], device=device)
    dense, packed = (0.5, 3, 0, False, 1), (0.5, -1, -1, False, 2)
    q = new(2, 5, 4, 8, grad=False).transpose(1, 2).requires_grad_()
    options, offsets = (None, -1, 0, False, 2.0, 0.3), torch.tensor([0, 2, 6], device=device)
    attention = (q, new(2, 2, 7, 8), new(2, 2, 7, 4), mask, new(7), None, None, seed, *options)
    tokens = (
        new(7, 4, 8),
        new(6, 2, 8),
        new(6, 2, 4),
        None,
        None,
        offsets,
        offsets,
        seed,
        *options,
    )
    fixed = [a.detach() if torch.is_tensor(a) else a for a in attention]
    out, log_sum_exp = OPS.attention(*fixed)
    qkv = new(7, 3, 2, 8, grad=False)
    stacked = OPS.attention(
        *qkv.unbind(1), None, None, offsets, offsets, None, None, -1, -1, False, 0.0, 0.0
    )
    cached = (
        *(new(2, 2, n, 8, grad=False) for n in (5, 5, 5, 7, 7)),
        lengths,
        mask,
        None,
        0.5,
        -1,
        0.0,
    )
    extras = (new(4), new(4, grad=False).abs(), False)
    fixed_extras = [a.detach() if torch.is_tensor(a) else a for a in extras]
    with_lse = OPS.attention_with_lse(*fixed, *fixed_extras)
    full_backward = (
        torch.randn_like(with_lse[1]),
        True,
        torch.randn_like(out),
        *with_lse[::2],
        [7],
    )
    paged = (
        *(new(7, heads, 8, grad=False) for heads in (4, 2, 2)),
        *(new(3, 2, 16, 8, grad=False) for _ in "kv"),
        *(torch.tensor([[2], [0]], device=device), lengths, offsets, 0.5, -1, 0.0),
        *fixed_extras,
    )
    pages = [(50 * t).to(torch.int8) for t in paged[3:5]]
    scales = [new(3, 2, 16, 1, grad=False).abs() for _ in "kv"]
    quantised = (*paged[:3], *pages, *paged[5:8], *scales, *paged[8:])
    layouts = {"cached": cached, "paged": paged, "quantised_paged": quantised}
    y = new(5, 7, grad=False).softmax(-1)
    return {
        "softmax": (new(2, 5, 7), mask, new(7), None, *dense, False),
        "softmax packed": (new(26), None, new(5), seqlens, *packed, False),
        "softmax_dropout": (new(2, 5, 7), None, new(7), None, *dense, False, seed, 0.3),
        "softmax_backward": (y, torch.randn_like(y), None, None, [7], *dense, 0.0),
        "softmax_with_sinks": (new(2, 5, 7), mask, new(2), *dense[:4], False),
        "softmax_with_sinks_backward": (y[None] / 2, y.sum(-1)[None] / 2, y[None], *dense[:4]),
        "triangle_slice": (new(9, 9, grad=False) > 0, y),
        "attention": attention,
        "attention packed": tokens,
        "attention_backward": (torch.randn_like(out), out, log_sum_exp, [7], *fixed),
        "stacked_attention_backward": (new(7, 2, 8, grad=False), *stacked, qkv, offsets, None, 0.0),
        "attention_with_lse": (*attention, *extras),
        "attention_with_lse packed": (*tokens, *extras),
        "attention_full_backward": (*full_backward, *fixed, *fixed_extras),
        **{
            f"{layout}_attention{lse}{form}": arguments
            for layout, arguments in layouts.items()
            for lse in ("", "_with_lse")
            for form in ("", "_kernel", "_functional")
        },
    }


@pytest.mark.parametrize("name", operator_calls("cpu"))
def test_opcheck(name, device):
    if name.startswith("quantised") and device == "cuda":
        pytest.skip("CUDA refuses int8 pages")
    results = torch.library.opcheck(
        getattr(OPS, name.split()[0]).default, operator_calls(device)[name]
    )
    assert set(results.values()) == {"SUCCESS"}
