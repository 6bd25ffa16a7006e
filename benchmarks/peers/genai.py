"""onnxruntime-genai's steps and its continuous batching, where that package is installed."""

import contextlib
import functools
import importlib
import importlib.util
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

from harness.timing import Call
from models import zoo
from models.steps import CACHED, SPREAD, Step

Serve = Callable[[list[list[int]], list[int]], list[list[int]]]


def is_installed() -> bool:
    return importlib.util.find_spec("onnxruntime_genai") is not None


def _package() -> Any:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    return importlib.import_module("onnxruntime_genai")


def _build(checkpoint: Path, folder: Path, precision: str, *options: str) -> None:
    """With CUDA graphs, and logits for the last tokens only."""
    options += "enable_cuda_graph=true", "prune_lm_head=true", "hf_token=false"
    builder = [sys.executable, "-m", "onnxruntime_genai.models.builder", "-p", precision]
    places = ["-e", "cuda", "-i", str(checkpoint), "-o", str(folder), "-c", f"{folder}.cache"]
    subprocess.run(
        [*builder, *places, "--extra_options", *options], check=True, stdout=subprocess.DEVNULL
    )


def build(checkpoint: Path, folder: Path, running: int) -> None:
    paging = "use_paged_attention=true", "gpu_utilization_factor=0.3"
    _build(checkpoint, folder, "fp16", *paging, f"max_batch_size={running}")


def _build_llama(precision: str, folder: Path) -> None:
    with tempfile.TemporaryDirectory() as checkpoint:
        zoo.save(zoo.decoder("llama"), Path(checkpoint))
        _build(Path(checkpoint), folder, precision)


def makers(precision: str) -> dict[str, zoo.Maker]:
    """For `steps`, and none if it is not installed."""
    maker = functools.partial(_build_llama, precision)
    return {f"genai-{precision}": maker} if is_installed() else {}


def steps(folder: Path, step: Step, units: int = 8) -> Call:
    """At batch 1, from one token on the host to the next, over the same lengths as ours."""
    og, (tokens,) = _package(), step.tokens.tolist()
    model = og.Model(str(folder))

    def started(prompt: list[int]) -> Any:
        options = og.GeneratorParams(model)
        options.set_search_options(max_length=CACHED + SPREAD + 4, do_sample=False)
        (generator := og.Generator(model, options)).append_tokens(prompt)
        return generator

    def stream() -> Iterator[object]:
        while True:
            generator = started(tokens[: CACHED - SPREAD])
            for _ in range(2 * SPREAD + 2):
                generator.generate_next_token()
                yield generator.get_next_tokens()

    step.check("genai", torch.from_numpy(np.array(started(tokens).get_logits())), units)
    return stream().__next__


@contextlib.contextmanager
def serving(folder: Path, running: int) -> Iterator[Serve]:
    og = _package()
    engine = og.Engine(og.Model(str(folder)))
    events = engine.create_event_buffer(2 * running)

    def serve(prompts: list[list[int]], limits: list[int]) -> list[list[int]]:
        answers = {}
        for prompt, limit in zip(prompts, limits, strict=True):
            request = engine.create_request()
            turn = og.TurnOptions(request)
            turn.set_do_sample(False)
            turn.set_max_generated_tokens(limit)
            request.begin_turn(np.array(prompt, np.int32), turn)
            answers[request] = list[int]()
        while engine.has_pending_requests():
            for event in engine.run(events):
                if int(event.flags) & int(og.EngineEventFlags.TOKEN):
                    answers[event.request].append(event.token)
                if int(event.flags) & int(og.EngineEventFlags.TURN_FINISHED):
                    event.request.close()
        return list(answers.values())

    yield serve
