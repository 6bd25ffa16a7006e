"""One fp16 decode step of a 1.24B Llama with 1000 cached tokens, in microseconds.

Ours is a step of `Generator.stream`, from one token on the host to the next, and so is
onnxruntime-genai's. The other peers upload nothing, pick no token and download nothing.
"""

from pathlib import Path
from typing import Any

import torch
import transformers

import onnx_ops
from harness.report import Report
from harness.timing import Call, wall_us
from models import zoo
from models.steps import CACHED, IN_STEP, Step
from peers import genai, opset_23

REPEATS = 100


def export_peer(path: Path) -> None:
    opset_23.export(zoo.decoder("llama").cpu(), path)


MAKERS = {"llama": zoo.export("llama"), "llama.onnx": export_peer, **genai.makers("fp16")}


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
    with zoo.made(MAKERS) as paths:
        model = zoo.decoder("llama")
        generator, sampling = (onnx_ops.Generator(paths["llama"], **IN_STEP) for _ in range(2))
        invariant = onnx_ops.Generator(paths["llama"], **IN_STEP, invariant=True)
        for size in (1, 32):
            step = Step(model, size)
            peer = opset_23.step(paths["llama.onnx"], step.last, step.past, step.logits)
            calls = {"ours": step.ours(generator), "ours-invariant": step.ours(invariant)}
            calls |= step.checked({"opset-23": peer})
            if size == 1:
                calls["ours-sampling"] = step.ours(sampling, temperature=0.8, top_p=0.95)
                calls["torch-compile"] = compiled(model, step)
                if built := paths.get("genai-fp16"):
                    calls["genai"] = genai.steps(built, step)
            report.compare(
                {f"step fp16 batch {size}": wall_us(calls, REPEATS) | {"limit": step.limit}},
                [("ours", peer) for peer in ("genai", "opset-23", "torch-compile", "limit")],
            )


if __name__ == "__main__":
    main()
