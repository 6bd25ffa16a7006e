"""distilgpt2 in fp32 on the CPU, with our library and in stock ONNX Runtime, in microseconds."""

import tempfile
from pathlib import Path

import numpy as np

import onnx_ops
import te_softmax
from harness.machine import cpu_name
from harness.report import Report
from harness.sessions import cpu_options
from harness.timing import Call, wall_us

PROMPT, CAPACITY = list(range(1000, 1960)), 1024


def runs(folder: Path, fused: bool, prompt: list[int], capacity: int) -> tuple[Call, Call]:
    batch = onnx_ops.Generator(folder, device="cpu", fused=fused, options=cpu_options()).new_batch(
        1, capacity
    )

    def step() -> object:
        batch.filled = len(prompt)
        return batch.step([13])

    return lambda: batch.start([prompt]), step


def main() -> None:
    report = Report(__doc__, cpu_name())
    with tempfile.TemporaryDirectory() as scratch:
        folder = te_softmax.export_pretrained("distilbert/distilgpt2", scratch)
        for prompt, capacity in ((PROMPT, CAPACITY), (PROMPT[:100], 128)):
            library, stock = (runs(folder, fused, prompt, capacity) for fused in (True, False))
            for index, (case, repeats) in enumerate(
                (("prompt of", 10), ("decode step after", 200))
            ):
                np.testing.assert_allclose(
                    np.asarray(library[index]()), np.asarray(stock[index]()), atol=1e-3
                )
                times = wall_us({"library": library[index], "stock": stock[index]}, repeats)
                report.add(f"{case} {len(prompt)} tokens", times)
                print(f"  speed over stock: {times['stock'] / times['library']:.2f}")


if __name__ == "__main__":
    main()
