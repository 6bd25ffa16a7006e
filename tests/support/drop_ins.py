"""The Transformer Engine, Megatron and MLPerf BERT classes, each beside what it should compute."""

import enum

import torch

import te_softmax
from support import reference
from support.paths import Wrapped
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
