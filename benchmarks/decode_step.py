"""One GPT-2 small decode step with 1000 cached tokens in ONNX Runtime, in microseconds.

Ours is a step of `Generator.stream`, from one token on the host to the next. The peers
(gpt2_peers.py) upload nothing, pick no token and download nothing.
"""

import collections
import itertools
import multiprocessing
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

import gpt2_peers
import onnx_ops
import te_softmax
from harness import HALVES, Call, Report, wall_us

CACHED, SPREAD = 1000, 20


def gpt2(dtype: torch.dtype) -> Any:
    torch.manual_seed(0)
    config = transformers.GPT2Config(eos_token_id=None)
    return transformers.GPT2LMHeadModel(config).to(dtype).eval()


def export(dtype: torch.dtype, path: Path) -> Path:
    if path.suffix:
        return gpt2_peers.export_opset_23(gpt2(dtype), path)
    return te_softmax.export_pretrained(gpt2(dtype), path, dtype=dtype)


def our_step(generator: onnx_ops.Generator, tokens: Tensor, **sampling: Any) -> Call:
    """Runs from 980 cached tokens to 1020, over and over. The median leaves out the prompts."""
    prompts = tokens[:, : CACHED - SPREAD].tolist()
    stream = itertools.chain.from_iterable(
        generator.stream(prompts, max_new_tokens=2 * SPREAD + 2, **sampling)
        for _ in itertools.count()
    )
    return lambda: collections.deque(itertools.islice(stream, len(prompts)), maxlen=0)


def check(name: str, logits: Tensor, wanted: Tensor) -> None:
    error = (logits.float().cpu() - wanted.float().cpu()).norm() / wanted.float().norm().cpu()
    if not error <= 8 * torch.finfo(wanted.dtype).eps:
        raise AssertionError(f"{name} is wrong: its logits' relative error is {error:.2g}")


@torch.no_grad()
def measure(model: Any, folder: Path, opset_23: Path, size: int) -> dict[str, float]:
    tokens = torch.randint(model.config.vocab_size, (size, CACHED + 1), device="cuda")
    last = tokens[:, -1:].contiguous()
    cache = model.transformer(tokens[:, :-1], use_cache=True).past_key_values
    past = [t.contiguous() for layer in cache.layers for t in (layer.keys, layer.values)]
    wanted = model(last, cache).logits

    calls = {}
    for name, cuda_graph, sampling in (
        ("ours", True, {}),
        ("ours-sampling", True, {"temperature": 0.8, "top_p": 0.95}),
        ("ours-no-graph", False, {}),
    ):
        generator = onnx_ops.Generator(folder, device="cuda", cuda_graph=cuda_graph)
        batch = generator.new_batch(size, 1024)
        batch.start(tokens[:, :-1].tolist())
        check(name, torch.from_numpy(batch.step(last[:, 0].tolist())), wanted[:, 0])
        calls[name] = our_step(generator, tokens, **sampling)

    logits = torch.empty_like(wanted)
    peers = {
        "hand-built-gqa": gpt2_peers.hand_built_step(model, last, past, logits),
        "opset-23": gpt2_peers.opset_23_step(opset_23, last, past, logits),
    }
    for name, call in peers.items():
        logits.zero_()
        torch.cuda.synchronize()
        call()
        check(name, logits, wanted)
    return wall_us(calls | peers, repeats=200)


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
            model, (folder, opset_23) = gpt2(dtype).cuda(), (job.result() for job in exports[name])
            for size in (1, 32):
                report.compare(
                    {f"step {name} batch {size}": measure(model, folder, opset_23, size)},
                    [("ours", "hand-built-gqa"), ("ours", "opset-23")],
                )


if __name__ == "__main__":
    main()
