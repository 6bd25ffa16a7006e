"""A Megatron-style GPT built on FusedScaleMaskSoftmax, exported with a past and a present.

It learns to count in threes, is exported by plain `torch.onnx.export`, and then counts in stock
ONNX Runtime. One graph serves the prompt, a chunk and a single token.

    python export_examples/megatron_gpt.py [--torchscript]

With NVTE_ONNX_KVCACHE_MAX_SEQ_LEN=64 in the environment, the causal mask is a slice of one constant
in place of a Trilu.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import onnxruntime as ort
import torch
from torch import Tensor, nn

from te_softmax import FusedScaleMaskSoftmax, attention_mask_func

VOCAB, HIDDEN, HEADS, LAYERS = 50, 32, 4, 2
HEAD_SIZE = HIDDEN // HEADS


class Block(nn.Module):
    """Hidden states are `[tokens, batch, hidden]`, as in Megatron."""

    def __init__(self) -> None:
        super().__init__()
        self.input_layernorm = nn.LayerNorm(HIDDEN)
        self.query_key_value = nn.Linear(HIDDEN, 3 * HIDDEN)
        self.scale_mask_softmax = FusedScaleMaskSoftmax(attention_mask_func)
        self.dense = nn.Linear(HIDDEN, HIDDEN)
        self.mlp = nn.Sequential(
            nn.LayerNorm(HIDDEN),
            nn.Linear(HIDDEN, 4 * HIDDEN),
            nn.GELU(),
            nn.Linear(4 * HIDDEN, HIDDEN),
        )

    def forward(self, x: Tensor, past: Tensor) -> tuple[Tensor, Tensor]:
        """`past` is `[2, batch, heads, earlier tokens, head size]`: the keys and the values."""
        mixed = self.query_key_value(self.input_layernorm(x))
        mixed = mixed.reshape(x.shape[0], x.shape[1], 3, HEADS, HEAD_SIZE).permute(2, 1, 3, 0, 4)
        present = torch.cat([past, mixed[1:]], dim=3)
        scores = mixed[0] @ present[0].transpose(2, 3)
        weights = self.scale_mask_softmax(scores, None, "causal", HEAD_SIZE**-0.5)
        x = x + self.dense((weights @ present[1]).permute(2, 0, 1, 3).reshape(x.shape))
        return x + self.mlp(x), present


class Gpt(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(VOCAB, HIDDEN)
        self.blocks = nn.ModuleList(Block() for _ in range(LAYERS))
        self.head = nn.Linear(HIDDEN, VOCAB)

    def forward(self, tokens: Tensor, past: Tensor) -> tuple[Tensor, Tensor]:
        x, presents = self.embedding(tokens).transpose(0, 1), []
        for layer, block in enumerate(self.blocks):
            x, present = block(x, past[layer])
            presents.append(present)
        return self.head(x).transpose(0, 1), torch.stack(presents)


def no_past(batch: int) -> Tensor:
    return torch.zeros(LAYERS, 2, batch, HEADS, 0, HEAD_SIZE)


def train() -> Gpt:
    torch.manual_seed(0)
    model = Gpt()
    optimiser = torch.optim.Adam(model.parameters(), lr=1e-2)
    for _ in range(80):
        tokens = (torch.randint(VOCAB, (16, 1)) + 3 * torch.arange(17)) % VOCAB
        logits, _ = model(tokens[:, :-1], no_past(16))
        optimiser.zero_grad()
        nn.functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten()).backward()
        optimiser.step()
    return model.eval()


def export(model: Gpt, path: Path, dynamo: bool) -> None:
    axes = {"tokens": {0: "batch", 1: "new"}, "past": {2: "batch", 4: "earlier"}}
    torch.onnx.export(
        model,
        (torch.zeros(2, 3, dtype=torch.int64), torch.zeros(LAYERS, 2, 2, HEADS, 5, HEAD_SIZE)),
        path,
        dynamo=dynamo,
        verbose=False,
        input_names=["tokens", "past"],
        output_names=["logits", "present"],
        dynamic_shapes=axes if dynamo else None,
        dynamic_axes=None if dynamo else axes,
    )


def generate(path: Path, chunks: list[list[int]], count: int) -> tuple[list[int], Tensor]:
    """Feeds the prompt chunk by chunk. Returns all tokens, and the logits before the last."""
    session = ort.InferenceSession(path, providers=["CPUExecutionProvider"])
    past, tokens = no_past(1).numpy(), [token for chunk in chunks for token in chunk]
    for step in range(len(chunks) + count - 1):
        new = chunks[step] if step < len(chunks) else tokens[-1:]
        logits, past = session.run(None, {"tokens": np.array([new]), "past": past})
        if step >= len(chunks) - 1:
            tokens.append(int(logits[0, -1].argmax()))
    return tokens, torch.from_numpy(logits[0, -1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--torchscript", action="store_true", help="export with dynamo=False")
    dynamo = not parser.parse_args().torchscript
    model = train()
    with tempfile.TemporaryDirectory() as scratch:
        export(model, Path(scratch, "gpt.onnx"), dynamo)
        tokens, logits = generate(Path(scratch, "gpt.onnx"), [[1, 4, 7], [10, 13]], count=8)
    expected, _ = model(torch.tensor([tokens[:-1]]), no_past(1))
    torch.testing.assert_close(logits, expected[0, -1], atol=1e-4, rtol=1e-4)
    print("ONNX Runtime counts:", *tokens)


if __name__ == "__main__":
    main()
