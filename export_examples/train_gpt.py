"""Trains a small GPT on Python's own sources, beside a twin on SDPA, then ships it.

python export_examples/train_gpt.py [--device cuda] [--steps 300]
"""

import argparse
import statistics
import sysconfig
import tempfile
from pathlib import Path
from typing import Any

import torch
import transformers

import onnx_ops
import te_softmax

BATCH, LENGTH, PROMPT, NEW_TOKENS = 16, 128, b"def __init__(", 48


def train(attention: str, device: str, steps: int) -> tuple[Any, list[float]]:
    """One token per byte. On a GPU it trains in bfloat16."""
    sources = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    words = b"".join(map(Path.read_bytes, sources)).split()  # or it would mostly learn to indent
    text = torch.frombuffer(bytearray(b" ").join(words), dtype=torch.uint8)
    sizes = {"vocab_size": 256, "n_positions": LENGTH, "n_embd": 128, "n_layer": 2, "n_head": 4}
    config = transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)
    config.attn_pdrop = config.embd_pdrop = config.resid_pdrop = 0.0  # so that the twins compare
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation=attention)
    optimiser, losses = torch.optim.AdamW(model.to(device).train().parameters(), lr=1e-3), []
    warm_up = torch.optim.lr_scheduler.LinearLR(optimiser, 0.05, total_iters=30)
    for _ in range(steps):
        places = torch.randint(len(text) - LENGTH, (BATCH, 1)) + torch.arange(LENGTH)
        tokens = text[places].to(device, torch.int64)
        with torch.autocast(device, torch.bfloat16, enabled=device == "cuda"):
            loss = model(tokens, labels=tokens).loss
        optimiser.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimiser.step()
        warm_up.step()
        losses.append(loss.item())
    return model.eval(), losses


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    default = "cuda" if torch.cuda.is_available() else "cpu"
    parser.add_argument("--device", choices=["cpu", "cuda"], default=default)
    parser.add_argument("--steps", type=int, default=300)
    options = parser.parse_args()

    te_softmax.register_transformers()
    model, losses = train("te_softmax", options.device, options.steps)
    _, twins = train("sdpa", options.device, options.steps)
    span = max(options.steps // 10, 1)
    for first in range(0, options.steps, span):
        ours, sdpa = (statistics.mean(curve[first : first + span]) for curve in (losses, twins))
        print(f"loss from step {first}: ours {ours:.4f}, SDPA {sdpa:.4f}")

    prompt = torch.tensor([list(PROMPT)], device=options.device)
    generated = model.generate(prompt, max_new_tokens=NEW_TOKENS, do_sample=False, pad_token_id=0)
    print("PyTorch:", bytes(generated[0].tolist()))
    with tempfile.TemporaryDirectory() as scratch:
        folder = te_softmax.export_pretrained(model, Path(scratch, "gpt"))
        for name, fused in (("ONNX Runtime with the library", True), ("stock ONNX Runtime", False)):
            generator = onnx_ops.Generator(folder, device=options.device, fused=fused)
            (result,) = generator.generate([list(PROMPT)], max_new_tokens=NEW_TOKENS)
            print(f"{name}:", PROMPT + bytes(result.token_ids))


if __name__ == "__main__":
    main()
