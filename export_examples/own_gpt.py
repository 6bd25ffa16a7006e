"""Trains a small GPT written in plain PyTorch, and generates from it in ONNX Runtime.

The model has no line that knows of caches or of te-softmax.
"""

import argparse
import tempfile

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import onnx_ops
import te_softmax

TEXT = b"The model that you train is the model that you ship. "
WIDTH, HEADS, CONTEXT = 64, 4, 64


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.qkv = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH))
        self.out = nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)
        )

    def forward(self, x: Tensor) -> Tensor:
        batch, tokens, _ = x.shape
        parts = self.qkv(x).split(WIDTH, dim=2)
        q, k, v = (t.view(batch, tokens, HEADS, WIDTH // HEADS).transpose(1, 2) for t in parts)
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(attended.transpose(1, 2).reshape(batch, tokens, WIDTH))
        return x + self.mlp(x)


class GPT(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(256, WIDTH), nn.Embedding(CONTEXT, WIDTH)
        self.blocks = nn.Sequential(Block(), Block())
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 256))

    def forward(self, input_ids: Tensor, position_ids: Tensor) -> Tensor:
        return self.head(self.blocks(self.tokens(input_ids) + self.positions(position_ids)))


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=150)
steps = parser.parse_args().steps

torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"
model, data = GPT().to(device), torch.tensor(list(TEXT * 3), device=device)
optimizer = torch.optim.AdamW(model.parameters(), lr=5e-3)
positions = torch.arange(CONTEXT, device=device)
with te_softmax.replace_sdpa():  # optional: it trains on our kernels too
    for _ in range(steps):
        places = torch.randint(len(TEXT), (8, 1), device=device) + positions
        logits = model(data[places], positions.expand_as(places))
        F.cross_entropy(logits.flatten(0, 1), data[places + 1].flatten()).backward()
        optimizer.step()
        optimizer.zero_grad()

with tempfile.TemporaryDirectory() as scratch:
    folder = te_softmax.export_decoder(model, scratch, max_positions=CONTEXT)
    (result,) = onnx_ops.Generator(folder).generate([list(TEXT[:20])], max_new_tokens=32)
print((TEXT[:20] + bytes(result.token_ids)).decode(errors="replace"))
