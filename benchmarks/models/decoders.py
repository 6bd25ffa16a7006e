"""Current decoders in fp16 through `Generator`, in microseconds.

A step has 1000 cached tokens. The limit is to read the weights and the cache once at 3.0 TB/s.
"""

from typing import Any

import torch

import onnx_ops
from harness.report import Report
from harness.timing import wall_us
from models import mixes, zoo
from models.steps import IN_STEP, Step

MAKERS = {name: zoo.export(name) for name in ("qwen3", "gemma3_text", "qwen2")}


def prompts(model: Any, generator: onnx_ops.Generator, *lengths: int) -> dict[str, float]:
    """From ids on the host to each first token there. Eager PyTorch has SDPA, and fills a cache."""
    ids = mixes.prompts(*lengths)

    @torch.no_grad()
    def eager() -> list[int]:
        logits = model(torch.tensor(ids).cuda(), logits_to_keep=1, use_cache=True).logits
        return logits[:, -1].argmax(-1).tolist()

    def ours() -> list[int]:
        return [result.token_ids[0] for result in generator.generate(ids, max_new_tokens=1)]

    # In fp16 a close call may go either way.
    assert sum(a != b for a, b in zip(ours(), eager(), strict=True)) <= max(len(ids) // 4, 1)
    return wall_us({"ours": ours, "eager": eager}, repeats=20)


def main() -> None:
    report = Report(__doc__, torch.cuda.get_device_name())
    with zoo.made(MAKERS) as folders:
        for name, folder in folders.items():
            model = zoo.decoder(name)
            step, generator = Step(model, 1), onnx_ops.Generator(folder, **IN_STEP)
            times = wall_us({"ours": step.ours(generator)}, 100) | {"limit": step.limit}
            report.compare({f"{name} step": times}, [("ours", "limit")])
        generator = onnx_ops.Generator(folder, device="cuda", reuse_prefixes=False)
        for lengths in ([1000] * 8, [40]):
            case = f"{name} prompts {len(lengths)} x {lengths[0]}"
            report.compare({case: prompts(model, generator, *lengths)}, [("ours", "eager")])


if __name__ == "__main__":
    main()
