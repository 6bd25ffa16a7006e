"""Model families in fp32 on the CPU, beside transformers' own ONNX exporter, in microseconds."""

import multiprocessing
import tempfile
import textwrap
import time
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

import onnx_ops
import te_softmax
from harness.machine import cpu_name
from harness.report import Report
from harness.sessions import cpu_options
from harness.timing import wall_us
from peers import exporters

DECODERS = """qwen3 gemma gemma2 gemma3_text phi phi3 gpt_neox gptj gpt_bigcode opt falcon bloom
    olmo2 granite smollm3 starcoder2 stablelm cohere""".split()  # noqa: SIM905
ENCODERS = ["modernbert", "xlm-roberta", "mpnet", "albert", "electra"]
VOCABULARY, PROMPT, ANSWER, BATCH = 8192, 128, 64, (8, 128)
SIZES = {
    2: "num_hidden_layers n_layer",
    8: "num_attention_heads n_head",
    4: "num_key_value_heads",
    64: "head_dim",
    512: "hidden_size n_embd word_embed_proj_dim",
    2048: "intermediate_size ffn_dim ffn_hidden_size",
    VOCABULARY: "vocab_size",
}


def build(name: str) -> Any:
    kind = transformers.CONFIG_MAPPING[name]
    defaults = kind().to_dict()
    sizes = {key: n for n, keys in SIZES.items() for key in keys.split() if key in defaults}
    config = kind(**sizes, bos_token_id=None, eos_token_id=None, pad_token_id=1)
    torch.manual_seed(0)
    loader = transformers.AutoModel if name in ENCODERS else transformers.AutoModelForCausalLM
    model = loader.from_config(config).eval()
    for weight in model.parameters():  # or a tied head would only repeat its input
        weight.data += 0.05 * torch.randn_like(weight)
    return model


def ours(model: Any, folder: Path) -> Callable[..., Any]:
    if model.can_generate():
        generator = onnx_ops.Generator(
            folder, device="cpu", options=cpu_options(), reuse_prefixes=False
        )
        return lambda prompt, count: generator.generate([prompt], max_new_tokens=count)[0].token_ids
    session = onnx_ops.session(folder / "model.onnx", device="cpu", options=cpu_options())

    def encode(ids: torch.Tensor) -> Any:
        feeds = {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}
        named = {x.name: feeds[x.name].numpy() for x in session.get_inputs()}
        return session.run(["last_hidden_state"], named)[0]

    return encode


def theirs(model: Any, folder: Path) -> Callable[..., Any]:
    return exporters.decoder(folder, model) if model.can_generate() else exporters.encoder(folder)


@torch.no_grad()
def task(model: Any) -> tuple[tuple[Any, ...], Any]:
    """What each contestant is called with, and what transformers gives in PyTorch."""
    if not model.can_generate():
        ids = torch.randint(2, VOCABULARY, BATCH)
        return (ids,), model(ids).last_hidden_state
    ids = torch.randint(2, VOCABULARY, (1, PROMPT))
    return (ids[0].tolist(), ANSWER), model.generate(ids, max_new_tokens=ANSWER)[0, PROMPT:]


def row(name: str) -> tuple[dict[str, float], dict[str, float]]:
    """The times to export and to run. A peer that fails or is wrong has none."""
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    model, example = build(name), torch.randint(2, VOCABULARY, (2, 9))
    arguments, wanted = task(model)
    contestants: dict[str, Any] = {
        "ours": (partial(te_softmax.export_pretrained, model), ours),
        "transformers": (partial(exporters.export, model, example, fusions=None), theirs),
        "transformers-fused": (partial(exporters.export, model, example, fusions="cpu"), theirs),
    }
    exports, calls = {}, {}
    with tempfile.TemporaryDirectory() as scratch:
        for who, (export, load) in contestants.items():
            try:
                start = time.perf_counter()
                export(Path(scratch, who))
                took = time.perf_counter() - start
                call = partial(load(model, Path(scratch, who)), *arguments)
                np.testing.assert_allclose(call(), wanted, atol=2e-3)
            except Exception as error:
                if who == "ours":
                    raise
                print(f"  {name}, {who}: {textwrap.shorten(repr(error), 250)}", flush=True)
                continue
            exports[who], calls[who] = 1e6 * took, call
        return exports, wall_us(calls, 5)


def main() -> None:
    report = Report(__doc__, f"{cpu_name()}; transformers {transformers.__version__}")
    runs = []
    with ProcessPoolExecutor(
        1, multiprocessing.get_context("spawn"), max_tasks_per_child=1
    ) as pool:
        names = DECODERS + ENCODERS
        for name, (exports, run) in zip(names, pool.map(row, names), strict=True):
            report.add(f"export {name}", exports)
            report.add(f"run {name}", run)
            runs.append(run)
    report.means(runs, [("ours", "transformers"), ("ours", "transformers-fused")])


if __name__ == "__main__":
    main()
