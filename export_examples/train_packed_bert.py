"""Trains a BERT-style encoder on FMHA to fill gaps in lines of Python, then ships it.

A batch is its lines end to end, with no padding, in training and in ONNX Runtime alike.

python export_examples/train_packed_bert.py [--steps 600]
"""

import argparse
import inspect
import random
import tempfile
from pathlib import Path
from types import SimpleNamespace

import torch
from torch import Tensor, nn

import onnx_ops
import te_softmax

HIDDEN, LONGEST, GAP = 64, 100, ord("?")
CONFIG = SimpleNamespace(
    hidden_size=HIDDEN, num_attention_heads=4, attention_probs_dropout_prob=0.1
)


class Layer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.qkv = nn.Sequential(nn.LayerNorm(HIDDEN), nn.Linear(HIDDEN, 3 * HIDDEN))
        self.attention, self.out = te_softmax.FMHA(CONFIG), nn.Linear(HIDDEN, HIDDEN)
        self.mlp = nn.Sequential(
            nn.LayerNorm(HIDDEN),
            nn.Linear(HIDDEN, 4 * HIDDEN),
            nn.GELU(),
            nn.Linear(4 * HIDDEN, HIDDEN),
        )

    def forward(self, x: Tensor, cu_seqlens: Tensor) -> Tensor:
        x = x + self.out(self.attention(self.qkv(x), cu_seqlens, LONGEST, self.training))
        return x + self.mlp(x)


class Encoder(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(256, HIDDEN), nn.Embedding(LONGEST, HIDDEN)
        self.layers = nn.ModuleList(Layer() for _ in range(2))
        self.head = nn.Sequential(nn.LayerNorm(HIDDEN), nn.Linear(HIDDEN, 256))

    def forward(self, tokens: Tensor, positions: Tensor, cu_seqlens: Tensor) -> Tensor:
        x = self.tokens(tokens) + self.positions(positions)
        for layer in self.layers:
            x = layer(x, cu_seqlens)
        return self.head(x)


def pack(lines: list[bytes]) -> dict[str, Tensor]:
    return {
        "tokens": torch.tensor(list(b"".join(lines))),
        "positions": torch.cat([torch.arange(len(line)) for line in lines]),
        "cu_seqlens": torch.tensor([0, *map(len, lines)]).cumsum(0).int(),
    }


def train(steps: int) -> Encoder:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    source = inspect.getsource(argparse).encode()
    lines = [line.strip()[:LONGEST] for line in source.splitlines() if line.strip()]
    torch.manual_seed(0)
    model, draw = Encoder().to(device), random.Random(0)
    optimiser = torch.optim.AdamW(model.parameters(), lr=3e-3)
    for step in range(steps):
        tokens, *layout = (t.to(device) for t in pack(draw.sample(lines, 64)).values())
        gaps = torch.rand(tokens.shape, device=device) < 0.15
        with torch.autocast(device, torch.bfloat16, enabled=device == "cuda"):
            logits = model(tokens.masked_fill(gaps, GAP), *layout)
            loss = nn.functional.cross_entropy(logits[gaps], tokens[gaps])
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        if step % 100 == 0 or step == steps - 1:
            print(f"step {step}: loss {loss.item():.3f}")
    return model.cpu().eval()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=600)
    model = train(parser.parse_args().steps)
    batch = pack([b"se?f.help = help", b"ret?rn None", b"d?f __init__(self,"])
    with tempfile.TemporaryDirectory() as scratch:
        path, axes = Path(scratch, "encoder.onnx"), [{0: "total"}, {0: "total"}, {0: "offsets"}]
        example = tuple(pack([b"any", b"lines"]).values())
        te_softmax.export(model, example, path, dynamic_shapes=axes, verbose=False)
        for fused in (True, False):
            feed = {name: t.numpy() for name, t in batch.items()}
            logits = torch.from_numpy(onnx_ops.session(path, fused=fused).run(None, feed)[0])
            torch.testing.assert_close(logits, model(**batch), atol=1e-4, rtol=1e-4)
            guesses = bytes(logits.argmax(1)[batch["tokens"] == GAP].tolist())
            print(f"fused={fused} matches PyTorch, and fills the gaps with {guesses!r}")


if __name__ == "__main__":
    main()
