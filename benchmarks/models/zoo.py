"""Models at the sizes of well-known ones, with random weights, and the files made from them."""

import contextlib
import functools
import multiprocessing
import os
import tempfile
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import tokenizers
import torch
import transformers

import te_softmax

Maker = Callable[[Path], object]
KEPT_IN = "TE_SOFTMAX_BENCHMARK_MODELS"

_NAMES = "hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads"
_SIZES = {
    "llama": ((2048, 8192, 16, 32, 8), {"vocab_size": 128256}),  # 3.2 1B
    "qwen2": ((1536, 8960, 28, 12, 2), {"vocab_size": 151936}),  # 1.5B
    "qwen3": ((2048, 6144, 28, 16, 8), {"vocab_size": 151936, "head_dim": 128}),  # 1.7B
    "gemma3_text": ((1152, 6912, 26, 4, 1), {"vocab_size": 262144, "sliding_window": 512}),  # 1B
}


def decoder(name: str, dtype: torch.dtype = torch.float16) -> Any:
    """On the GPU, with the same weights in every process. `name` is a model type."""
    settings: dict[str, Any] = {"eos_token_id": None, "tie_word_embeddings": True}
    if name in _SIZES:
        settings |= dict(zip(_NAMES.split(), _SIZES[name][0], strict=True)) | _SIZES[name][1]
        settings["max_position_embeddings"] = 4096
    torch.manual_seed(0)
    with torch.device("cuda"):
        config = transformers.AutoConfig.for_model(name, **settings)
        return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()


def tokenizer(words: int) -> Any:
    """Its words are the numbers from 0."""
    levels = tokenizers.models.WordLevel({str(n): n for n in range(words)}, "0")
    (numbers := tokenizers.Tokenizer(levels)).pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=numbers)


def save(model: Any, checkpoint: Path) -> None:
    """A peer's builder wants a tokenizer and an end token, whichever they are."""
    model.config.eos_token_id = model.generation_config.eos_token_id = 0
    model.lm_head.weight.data[0] = 0  # so it never wins
    for part in (model, tokenizer(1)):
        part.save_pretrained(checkpoint)


def _export(name: str, dtype: torch.dtype, folder: Path, **options: Any) -> None:
    te_softmax.export_pretrained(decoder(name, dtype).cpu(), folder, dtype=dtype, **options)


def export(name: str, dtype: torch.dtype = torch.float16, **options: Any) -> Maker:
    return functools.partial(_export, name, dtype, **options)


def _make(maker: Maker, path: Path) -> None:
    if not (mark := path.with_name(f"{path.name}.made")).exists():
        maker(path)
        mark.touch()


@contextlib.contextmanager
def made(makers: Mapping[str, Maker]) -> Iterator[dict[str, Path]]:
    """Each in a process of its own. They stay, and are used again, in the folder `$KEPT_IN`."""
    with tempfile.TemporaryDirectory() as scratch:
        paths = {name: Path(os.environ.get(KEPT_IN, scratch), name) for name in makers}
        next(iter(paths.values())).parent.mkdir(parents=True, exist_ok=True)
        with ProcessPoolExecutor(len(makers), multiprocessing.get_context("spawn")) as pool:
            list(pool.map(_make, makers.values(), paths.values()))
        yield paths
