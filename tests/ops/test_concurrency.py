"""Sessions that are called from many threads give what they give to one."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import onnx_ops
import te_softmax
from support.models import tiny_gpt2
from support.paths import export, open_session
from support.problems import PROBLEMS

THREADS = 8
NAMES = [
    "softmax-odd",
    "softmax-packed-bias",
    "attention-hidden-tiles",
    "attention-rare-types",
    "attention-packed",
    "attention-decode-long",
    "attention-decode-odd-size",
    "attention-chunk",
]


def assert_threads_agree(calls, repeats):
    wanted = [call() for call in calls]

    def repeat(call, right):
        for _ in range(repeats):
            np.testing.assert_equal(call(), right)

    with ThreadPoolExecutor(len(calls)) as pool:
        list(pool.map(repeat, calls, wanted))


@pytest.mark.parametrize("sessions", [1, 2])
@pytest.mark.parametrize(
    ("where", "options"),
    [
        pytest.param("cpu", {}, id="cpu"),
        pytest.param("cuda", {}, id="cuda", marks=pytest.mark.gpu),
        pytest.param(
            "cuda", {"use_ep_level_unified_stream": "1"}, id="one-stream", marks=pytest.mark.gpu
        ),
    ],
)
@pytest.mark.parametrize("name", NAMES)
def test_sessions(name, where, options, sessions):
    problem, dtype = PROBLEMS[name], torch.float16
    model = export(problem.function(te_softmax), problem.inputs(dtype), fused=True)
    opened = [open_session(model, where, library=True, **options) for _ in range(sessions)]

    def call_of(session):
        feeds = {f"x{i}": t.numpy() for i, t in enumerate(problem.inputs(dtype))}
        return lambda: session.run(None, feeds)[0].tobytes()

    calls = [call_of(opened[i % sessions]) for i in range(THREADS)]
    assert_threads_agree(calls, repeats=5 if where == "cpu" else 25)


@pytest.mark.parametrize("count", [1, 2])
def test_generators(count, device, tmp_path):
    te_softmax.export_pretrained(tiny_gpt2(), tmp_path)
    generators = [onnx_ops.Generator(tmp_path, device=device) for _ in range(count)]

    def call_of(i):
        prompts = [list(range(i, 21 * i + 1))] * (1 + i % 3)
        return lambda: generators[i % count].generate(prompts, max_new_tokens=12)

    assert_threads_agree([call_of(i) for i in range(THREADS)], repeats=4)
