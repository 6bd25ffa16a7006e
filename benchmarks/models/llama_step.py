"""One fp16 decode step of a 1.24B Llama with 1000 cached tokens, in microseconds.

Ours is a step of `Generator.stream`, from one token on the host to the next. The peers upload
nothing, pick no token and download nothing.
"""

import multiprocessing
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch
import transformers

import onnx_ops
import te_softmax
from harness.report import Report
from harness.timing import Call, wall_us
from models.steps import CACHED, IN_STEP, Step
from peers import opset_23

REPEATS = 100


def llama() -> Any:
    """Llama 3.2 1B's sizes, with the same random weights in every process."""
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=128256,
        hidden_size=2048,
        intermediate_size=8192,
        num_hidden_layers=16,
        num_attention_heads=32,
        num_key_value_heads=8,
        tie_word_embeddings=True,
        eos_token_id=None,
    )
    with torch.device("cuda"):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float16).eval()


def export(path: Path) -> Path:
    if path.suffix:
        return opset_23.export(llama().cpu(), path)
    return te_softmax.export_pretrained(llama().cpu(), path, dtype=torch.float16)


@torch.no_grad()
def compiled(model: Any, step: Step) -> Call:
    """transformers with a static cache, under `torch.compile` with CUDA graphs."""
    cache = transformers.StaticCache(model.config, max_cache_len=CACHED + REPEATS + 20)
    model.base_model(step.tokens[:, :-1], past_key_values=cache, use_cache=True)
    forward = torch.compile(model.forward, mode="reduce-overhead", fullgraph=True, dynamic=False)

    @torch.no_grad()
    def call() -> torch.Tensor:
        logits = forward(step.last, past_key_values=cache, use_cache=True).logits
        torch.cuda.synchronize()
        return logits

    step.check("torch.compile", call())
    return call


def main() -> None:
    report = Report(__doc__, torch.cuda.get_device_name())
    with tempfile.TemporaryDirectory() as scratch:
        with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
            exports = [pool.submit(export, Path(scratch, name)) for name in ("ours", "peer.onnx")]
            model = llama()
            steps = {size: Step(model, size) for size in (1, 32)}
            in_torch = {1: {"torch-compile": compiled(model, steps[1])}}
        folder, exported = (job.result() for job in exports)
        generator = onnx_ops.Generator(folder, **IN_STEP)
        invariant = onnx_ops.Generator(folder, **IN_STEP, invariant=True)
        for size, step in steps.items():
            peer = opset_23.step(exported, step.last, step.past, step.logits)
            calls = {"ours": step.ours(generator), "ours-invariant": step.ours(invariant)}
            calls |= step.checked({"opset-23": peer})
            times = wall_us(calls | in_torch.get(size, {}), REPEATS) | {"limit": step.limit}
            report.compare(
                {f"step fp16 batch {size}": times},
                [("ours", peer) for peer in ("opset-23", "torch-compile", "limit")],
            )


if __name__ == "__main__":
    main()
