"""One GPT-2 small decode step with 1000 cached tokens in ONNX Runtime, in microseconds.

Ours is a step of `Generator.stream`, from one token on the host to the next. The peers
upload nothing, pick no token and download nothing.
"""

import functools
from pathlib import Path
from typing import Any

import torch

import onnx_ops
from harness.report import Report
from harness.tensors import HALVES
from harness.timing import wall_us
from models import zoo
from models.steps import IN_STEP, Step
from peers import opset_23
from peers.gpt2 import hand_built_step


def export_peer(dtype: torch.dtype, path: Path) -> None:
    opset_23.export(zoo.decoder("gpt2", dtype).cpu(), path)


MAKERS = {f"gpt2-{k}": zoo.export("gpt2", t) for k, t in (HALVES | {"fp32": torch.float32}).items()}
MAKERS |= {f"gpt2-{k}.onnx": functools.partial(export_peer, t) for k, t in HALVES.items()}


def measure(model: Any, folder: Path, exported: Path, size: int) -> dict[str, float]:
    step = Step(model, size)
    generator, sampling = (onnx_ops.Generator(folder, **IN_STEP) for _ in range(2))
    calls = {
        "ours": step.ours(generator),
        "ours-sampling": step.ours(sampling, temperature=0.8, top_p=0.95),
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
    with zoo.made(MAKERS) as paths:
        for name, dtype in HALVES.items():
            files = [paths[f"gpt2-{name}{end}"] for end in ("", ".onnx")]
            for size in (1, 32):
                times = measure(zoo.decoder("gpt2", dtype), files[0], files[1], size)
                report.compare(
                    {f"step {name} batch {size}": times},
                    [("ours", "hand-built-gqa"), ("ours", "opset-23")],
                )
        step = Step(zoo.decoder("gpt2", torch.float32), 1)
        ours = step.ours(onnx_ops.Generator(paths["gpt2-fp32"], **IN_STEP), units=64)
        times = wall_us({"ours": ours}, repeats=200) | {"limit": step.limit}
        report.compare({"step fp32 batch 1": times}, [("ours", "limit")])


if __name__ == "__main__":
    main()
