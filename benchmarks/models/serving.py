"""A Llama of 1.24B in fp16 as a service uses it, in microseconds."""

import contextlib
import multiprocessing
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch

import te_softmax
from harness.report import Report
from models import mixes, zoo
from onnx_ops import Generator
from onnx_ops.generation.sampling import Sampler
from peers import continuous, genai
from peers.genai import Serve

REQUESTS, RUNNING = 256, 32
SPAWN = multiprocessing.get_context("spawn")


def export(checkpoint: Path, folder: Path) -> None:
    te_softmax.export_pretrained(checkpoint, folder, dtype=torch.float16)


@contextlib.contextmanager
def ours(folder: Path, running: int) -> Iterator[Serve]:
    generator = Generator(folder, device="cuda", max_batch=running)
    yield lambda prompts, limits: [
        result.token_ids for result in generator.generate(prompts, max_new_tokens=limits)
    ]


@contextlib.contextmanager
def padded(folder: Path, running: int) -> Iterator[Serve]:
    """One batch after another through `new_batch`, each until its longest answer ends."""
    batch = Generator(folder, device="cuda").new_batch(running, 1536)
    greedy, rows = Sampler(running, 0, None, None, None), range(running)

    def serve(prompts: list[list[int]], limits: list[int]) -> list[list[int]]:
        answers = []
        for first in range(0, len(prompts), running):
            wanted = limits[first : first + running]
            batch.feed_prompts(prompts[first : first + running])
            steps = [list(batch.pick(greedy, rows).values())]
            while len(steps) < max(wanted):
                batch.feed(steps[-1])
                steps.append(list(batch.pick(greedy, rows).values()))
            answers += [[step[row] for step in steps[: wanted[row]]] for row in rows]
        return answers

    yield serve


def many_requests(serving: Callable[..., Any], folder: Path) -> tuple[float, list[list[int]]]:
    """After three times as many as run at a time, with short answers, so that some join midway."""
    random = np.random.default_rng(1)
    lengths, limits = random.integers(20, 1001, REQUESTS), random.integers(10, 401, REQUESTS)
    prompts = mixes.prompts(*lengths)
    with serving(folder, RUNNING) as serve:
        serve(mixes.prompts(*lengths[: 3 * RUNNING]), [*range(2, 2 + 3 * RUNNING)])
        start = time.perf_counter()
        answers = serve(prompts, limits.tolist())
        seconds = time.perf_counter() - start
    assert list(map(len, answers)) == limits.tolist()
    return 1e6 * seconds, answers


def compare_services(report: Report, contestants: dict[str, tuple[Any, Path]]) -> None:
    """Each in a process of its own. In fp16 a close call may go either way, so most must agree."""
    times, firsts = {}, {}
    for name, contestant in contestants.items():
        with ProcessPoolExecutor(1, SPAWN) as pool:
            times[name], answers = pool.submit(many_requests, *contestant).result()
        firsts[name] = np.array([answer[0] for answer in answers])
        agree = np.mean(firsts[name] == firsts["ours"])
        rate = 1e6 * sum(map(len, answers)) / times[name]
        print(
            f"  {name}: {rate:.0f} tokens a second; {agree:.0%} of first tokens are ours",
            flush=True,
        )
        assert agree > 0.9
        report.add(f"{REQUESTS} requests", {name: times[name]})
    report.means([times], [("ours", name) for name in times if name != "ours"])


def compare_mixes(report: Report, folder: Path) -> None:
    generator = Generator(folder, device="cuda")
    chats = {"reuse": generator, "no-reuse": Generator(folder, device="cuda", reuse_prefixes=False)}
    for case, times in {
        "1000 and 7 of 40": mixes.uneven(generator, [1000] + [40] * 7, 20),
        "8 threads": mixes.threads(generator, 100),
        "fifth turn": mixes.fifth_turn(chats, 3),
    }.items():
        first, second = times
        report.compare({case: times}, [(first, second)])


def main() -> None:
    report = Report(__doc__, torch.cuda.get_device_name())
    with tempfile.TemporaryDirectory() as scratch:
        checkpoint, folder, built = (Path(scratch, name) for name in ("source", "ours", "genai"))
        zoo.save(zoo.decoder("llama"), checkpoint)
        contestants: dict[str, tuple[Any, Path]] = {
            "ours": (ours, folder),
            "padded": (padded, folder),
        }
        with ProcessPoolExecutor(1, SPAWN) as pool:
            exporting = pool.submit(export, checkpoint, folder)
            if genai.is_installed():
                genai.build(checkpoint, built, RUNNING)
                contestants["genai"] = genai.serving, built
            else:
                print("onnxruntime-genai-cuda is left out: it is not installed")
        exporting.result()
        compare_mixes(report, folder)
        compare_services(report, contestants | {"transformers": (continuous.serving, checkpoint)})


if __name__ == "__main__":
    main()
