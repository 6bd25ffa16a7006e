"""Exports a layer with an in-place cache, and runs the one file with and without our library.

python export_examples/cached_attention.py
"""

import tempfile
from pathlib import Path

import torch
from torch import Tensor

import onnx_ops
import te_softmax

HEADS, HEAD_SIZE, CAPACITY = 4, 16, 32


class SelfAttention(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.qkv = torch.nn.Linear(HEADS * HEAD_SIZE, 3 * HEADS * HEAD_SIZE)

    def forward(
        self, x: Tensor, k_cache: Tensor, v_cache: Tensor, lengths: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        q, k, v = (
            t.unflatten(2, (HEADS, HEAD_SIZE)).transpose(1, 2) for t in self.qkv(x).chunk(3, 2)
        )
        out = te_softmax.cached_attention(q, k, v, k_cache, v_cache, lengths)
        return out.transpose(1, 2).flatten(2), k_cache, v_cache  # each cache must be returned


def empty_caches() -> list[Tensor]:
    return [torch.zeros(1, HEADS, CAPACITY, HEAD_SIZE) for _ in range(2)]


def main() -> None:
    model, x = SelfAttention().eval(), torch.randn(1, 6, HEADS * HEAD_SIZE)
    expected, _, _ = model(x, *empty_caches(), torch.tensor([0]))
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, "layer.onnx")
        te_softmax.export(
            model,
            (x, *empty_caches(), torch.tensor([0])),
            path,
            verbose=False,
            input_names=["x", "k", "v", "lengths"],
            output_names=["out", "new_k", "new_v"],
            dynamic_shapes=({1: "tokens"}, None, None, None),
        )
        for fused in (True, False):
            session = onnx_ops.session(path, fused=fused)
            k, v = (cache.numpy() for cache in empty_caches())
            for start, end in ((0, 5), (5, 6)):  # a prompt, then one token
                feed = {
                    "x": x[:, start:end].numpy(),
                    "k": k,
                    "v": v,
                    "lengths": torch.tensor([start]).numpy(),
                }
                out, k, v = session.run(None, feed)
                torch.testing.assert_close(torch.from_numpy(out), expected[:, start:end])
            print(f"fused={fused} on {session.get_providers()[0]} matches PyTorch")


if __name__ == "__main__":
    main()
