"""One GPT-2 small decode step with 1000 cached tokens in ONNX Runtime, in microseconds.

Ours is a step of `Generator.stream`, from one token on the host to the next. The peers
upload nothing, pick no token and download nothing.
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
from harness.tensors import HALVES
from harness.timing import wall_us
from models.steps import IN_STEP, Step
from peers import opset_23
from peers.gpt2 import hand_built_step


def gpt2(dtype: torch.dtype) -> Any:
    torch.manual_seed(0)
    config = transformers.GPT2Config(eos_token_id=None)
    return transformers.GPT2LMHeadModel(config).to(dtype).eval()


def export(dtype: torch.dtype, path: Path) -> Path:
    if path.suffix:
        return opset_23.export(gpt2(dtype), path)
    return te_softmax.export_pretrained(gpt2(dtype), path, dtype=dtype)


def measure(model: Any, folder: Path, exported: Path, size: int) -> dict[str, float]:
    step, generator = Step(model, size), onnx_ops.Generator(folder, **IN_STEP)
    calls = {
        "ours": step.ours(generator),
        "ours-sampling": step.ours(generator, temperature=0.8, top_p=0.95),
        "ours-no-graph": step.ours(onnx_ops.Generator(folder, **IN_STEP, cuda_graph=False)),
    }
    tensors = step.last, step.past, step.logits
    peers = {
        "hand-built-gqa": hand_built_step(model, *tensors),
        "opset-23": opset_23.step(exported, *tensors),
    }
    return wall_us(calls | step.checked(peers), repeats=200)


def main() -> None:
    report = Report(__doc__, torch.cuda.get_device_name())
    with tempfile.TemporaryDirectory() as scratch:
        with ProcessPoolExecutor(4, multiprocessing.get_context("spawn")) as pool:
            exports = {
                name: [
                    pool.submit(export, dtype, Path(scratch, name + end)) for end in ("", ".onnx")
                ]
                for name, dtype in HALVES.items()
            }
        for name, dtype in HALVES.items():
            model, (folder, exported) = gpt2(dtype).cuda(), (job.result() for job in exports[name])
            for size in (1, 32):
                report.compare(
                    {f"step {name} batch {size}": measure(model, folder, exported, size)},
                    [("ours", "hand-built-gqa"), ("ours", "opset-23")],
                )


if __name__ == "__main__":
    main()
