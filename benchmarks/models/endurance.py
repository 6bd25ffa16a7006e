"""Memory in use, in megabytes, over 100,000 decode steps and over 200 loads of a model.

It runs on the GPU if there is one, which nothing else may then be using.
"""

import itertools
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
import torch
import transformers

import onnx_ops
import te_softmax
from harness.machine import cpu_name, host_megabytes
from harness.report import Report
from onnx_ops.runtime import devices

DEVICE = devices.choose_device().kind
STEPS, LOADS = 100_000, 200
# Requests take turns, so that no batch has the shape of the last: sequences, prompt, new tokens.
REQUESTS = ((1, 5, 100), (3, 90, 50), (2, 1, 250), (1, 200, 100))
ONE_NODE = """<ir_version: 9, opset_import: ["": 20]>
square (float[8, 8] x) => (float[8, 8] y) { y = MatMul(x, x) }"""


def in_use() -> dict[str, float]:
    memory = {"host": host_megabytes()}
    if DEVICE == "cuda":
        free, total = torch.cuda.mem_get_info()
        memory["device"] = (total - free) / 1e6
    return memory


def watch(report: Report, what: str, count: int, each: int, work: Callable[[], object]) -> None:
    """`work` does `each` of `what`. A tenth more goes first, to fill caches and arenas."""
    for done in range(-count // 10, count + 1, each):
        if done >= 0 and done % (count // 2) == 0:
            report.add(f"after {done} {what}", in_use())
        if done < count:
            work()


def serve(generator: onnx_ops.Generator) -> None:
    for (size, prompt, new), temperature in zip(REQUESTS, itertools.cycle((0.0, 1.0))):
        generator.generate([[7] * prompt] * size, max_new_tokens=new, temperature=temperature)


def load_and_release(folder: Path) -> None:
    onnx_ops.Generator(folder, device=DEVICE).generate([[1, 2, 3] * 9], max_new_tokens=4)


def bare_session() -> None:
    """What ONNX Runtime keeps of any session, with no code of ours."""
    model = onnx.parser.parse_model(ONE_NODE).SerializeToString()
    provider = devices.Device(DEVICE).provider
    session = ort.InferenceSession(model, providers=[provider])
    if session.get_providers()[0] != provider:
        raise RuntimeError(f"{provider} did not load")
    session.run(None, {"x": np.ones((8, 8), np.float32)})


def main() -> None:
    machine = torch.cuda.get_device_name() if DEVICE == "cuda" else cpu_name()
    report = Report(__doc__, machine, column="megabytes")
    config = transformers.GPT2Config(
        vocab_size=512, n_embd=64, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=None
    )
    with tempfile.TemporaryDirectory() as scratch:
        dtype = torch.float16 if DEVICE == "cuda" else torch.float32
        model = transformers.GPT2LMHeadModel(config)
        folder = te_softmax.export_pretrained(model, scratch, dtype=dtype)
        generator, each = onnx_ops.Generator(folder, device=DEVICE), sum(r[2] for r in REQUESTS)
        watch(report, "steps", STEPS, each, lambda: serve(generator))
        watch(report, "loads", LOADS, 1, lambda: load_and_release(folder))
        watch(report, "bare sessions", LOADS, 1, bare_session)


if __name__ == "__main__":
    main()
