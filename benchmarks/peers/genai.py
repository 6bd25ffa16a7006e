"""onnxruntime-genai's continuous batching, where that package is installed."""

import contextlib
import importlib
import importlib.util
import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

Serve = Callable[[list[list[int]], list[int]], list[list[int]]]


def is_installed() -> bool:
    return importlib.util.find_spec("onnxruntime_genai") is not None


def build(checkpoint: Path, folder: Path, running: int) -> None:
    """With paged attention, CUDA graphs, and logits for the last tokens only."""
    options = ["use_paged_attention=true", "enable_cuda_graph=true", "prune_lm_head=true"]
    options += [f"max_batch_size={running}", "gpu_utilization_factor=0.3", "hf_token=false"]
    builder = [sys.executable, "-m", "onnxruntime_genai.models.builder", "-p", "fp16", "-e", "cuda"]
    places = ["-i", str(checkpoint), "-o", str(folder), "-c", f"{folder}.cache"]
    subprocess.run(
        [*builder, *places, "--extra_options", *options], check=True, stdout=subprocess.DEVNULL
    )


@contextlib.contextmanager
def serving(folder: Path, running: int) -> Iterator[Serve]:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    og = importlib.import_module("onnxruntime_genai")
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
