"""Attention on rows of `q | k | v`: with rotary positions and a cache, or on a packed batch."""

from dataclasses import dataclass

import pytest
import torch

from onnx_ops.ops.table import ROTARY_CACHED_ATTENTION, STACKED_PACKED_ATTENTION
from support import reference
from support.layers import Rotate, model_of
from support.paths import open_session, run_bound


@dataclass(frozen=True)
class Step:
    rotation: Rotate
    tokens: int
    lengths: tuple[int, ...]
    extras: bool = False  # a mask and sinks

    def inputs(self, dtype):
        batch, (heads, kv_heads, _), size = (
            len(self.lengths),
            self.rotation.heads,
            self.rotation.size,
        )
        capacity = max(self.lengths) + self.tokens + 3
        tensors = {"qkv": torch.randn(batch, self.tokens, (heads + 2 * kv_heads) * size).to(dtype)}
        for name in ("k_cache", "v_cache"):
            tensors[name] = torch.randn(batch, kv_heads, capacity, size).to(dtype)
        tensors |= self.rotation.constants(dtype) | {"lengths": torch.tensor(self.lengths)}
        tensors["positions"] = torch.randint(50, (batch, self.tokens))
        if self.extras:
            tensors |= {
                "mask": torch.rand(batch, 1, 1, capacity) < 0.8,
                "sinks": torch.randn(heads),
            }
        del tensors["sources"]
        return tensors

    def results(self, qkv, k_cache, v_cache, lengths, mask=None, sinks=None, **constants):
        heads, caches = self.rotation.heads, [k_cache.clone(), v_cache.clone()]
        rows = self.rotation.result(qkv, sources=[*range(sum(heads))], **constants)
        q, k, v = rows.unflatten(2, (sum(heads), -1)).transpose(1, 2).split(heads, 1)
        out = reference.cached_attention(
            q, k, v, *caches, lengths, mask=mask, sinks=sinks, scale=0.1
        )
        return [out.transpose(1, 2).flatten(2), *caches]


STEPS = {
    "llama": Step(Rotate((32, 8, 8), 64, 64), 1, (1000,)),
    "qwen3": Step(Rotate((4, 2, 2), 128, 128, norms=True), 1, (0, 63, 64, 700), extras=True),
    "gemma": Step(Rotate((4, 1, 1), 256, 256, norms=True), 3, (511, 2)),
    "part": Step(Rotate((9, 3, 3), 80, 48, norms=True), 2, (130, 31), extras=True),
    "neighbours": Step(Rotate((2, 2, 2), 32, 16, interleaved=True), 4, (62,) * 40),
    "many-heads": Step(Rotate((24, 1, 1), 16, 16), 3, (40, 300)),
    "prompt": Step(Rotate((4, 2, 2), 64, 64, norms=True), 150, (0, 77), extras=True),
}


def run(operator, tensors, attributes, like, device):
    model = model_of([(operator, tensors, attributes, like[0].dtype)])
    outputs = [torch.full_like(t, torch.nan, device=device) for t in like]
    session = open_session(model, device, library=device == "cuda")
    run_bound(session, [t.to(device) for t in tensors.values()], outputs)
    return [t.cpu() for t in outputs]


def check(operator, tensors, attributes, function, device):
    plain = function(**tensors)
    truth = function(**dict(zip(tensors, reference.in_float64(tensors.values()), strict=True)))
    for results in zip(
        run(operator, tensors, attributes, plain, device), plain, truth, strict=True
    ):
        reference.assert_accurate(*results)


def check_step(step, dtype, device, **more):
    attributes = {k: v for k, v in step.rotation.attributes.items() if not k.endswith("heads")}
    attributes |= {"scale": 0.1, "overlaps": 1, **more}
    check(ROTARY_CACHED_ATTENTION, step.inputs(dtype), attributes, step.results, device)


@pytest.mark.gpu
@pytest.mark.parametrize("invariant", [0, 1])
@pytest.mark.parametrize("name", STEPS)
def test_rotary_kernels(name, invariant, dtype):
    check_step(STEPS[name], dtype, "cuda", invariant=invariant)


@pytest.mark.parametrize("name", STEPS)
def test_rotary_fallbacks(name):
    check_step(STEPS[name], torch.float32, "cpu")


@pytest.mark.parametrize("heads", [(4, 4, 4), (6, 2, 2)])
def test_packed(heads, dtype, device):
    if (dtype, device) == (torch.bfloat16, "cpu"):
        pytest.skip("the CPU provider has few operators for bfloat16")

    def results(qkv, cu_seqlens_q, cu_seqlens_k):
        rows = qkv[0].unflatten(1, (-1, 32)).split(heads, 1)
        out = reference.packed_attention(
            *rows, cu_seqlens_q, cu_seqlens_k, scale=0.2, window=(9, 4)
        )
        return [out.flatten(1)[None]]

    offsets = torch.tensor([0, 5, 5, 140])  # and ten tokens of no sequence
    tensors = {"qkv": torch.randn(1, 150, 32 * sum(heads)).to(dtype)}
    tensors |= {"cu_seqlens_q": offsets, "cu_seqlens_k": offsets}
    attributes = {"q_heads": heads[0], "k_heads": heads[1], "scale": 0.2}
    attributes |= {"window_left": 9, "window_right": 4}
    check(STACKED_PACKED_ATTENTION, tensors, attributes, results, device)
