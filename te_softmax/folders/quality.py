"""Measures how far a quantised folder is from its source, as it really runs."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers
import torch
from torch import Tensor

import onnx_ops
from onnx_ops.artifact.manifest import FEATURES, GENERATION, MODEL_FILE, Manifest, Quality
from te_softmax.folders.passages import PASSAGES
from te_softmax.folders.weights import InFloat32

_LONGEST, _RANDOM_ROWS, _RANDOM_TOKENS = 128, 8, 32

# From the ids `[1, tokens]` to a decoder's logits for each token, or an encoder's first output.
Source = Callable[[Tensor], Tensor]


def of_decoder(model: torch.nn.Module) -> Source:
    return lambda ids: model(ids, torch.arange(ids.shape[1])[None])


def _english(manifest: Manifest, tokenizer: tokenizers.Tokenizer) -> list[list[int]]:
    """A classifier gives one result for each text, so an encoder gets single sentences."""
    if manifest.task == GENERATION:
        texts = [" ".join(passage) for passage in PASSAGES]
    else:
        texts = [sentence for passage in PASSAGES for sentence in passage]
    return [tokenizer.encode(text).ids for text in texts]


def _usable(rows: list[list[int]], manifest: Manifest) -> list[list[int]]:
    """After the prompt's one token, an end token would stop a decoder."""
    ends = manifest.eos_token_ids if manifest.task == GENERATION else []
    longest = min(_LONGEST, manifest.longest_unshifted - 1) or 1
    rows = [[n for n in row if n < manifest.vocab_size] for row in rows]
    return [[row[0], *(n for n in row[1:] if n not in ends)][:longest] for row in rows if row]


class Sample:
    """A few texts and the source model's results, which outlive the model."""

    @torch.no_grad()
    def __init__(
        self, source: Source, manifest: Manifest, tokenizer: tokenizers.Tokenizer | None
    ) -> None:
        self._task, self._text = manifest.task, "English text"
        self._rows = _usable(_english(manifest, tokenizer), manifest) if tokenizer else []
        if not self._rows:
            random, shape = np.random.default_rng(0), (_RANDOM_ROWS, _RANDOM_TOKENS)
            rows = random.integers(manifest.vocab_size, size=shape).tolist()
            self._rows, self._text = _usable(rows, manifest), "random tokens"
        with InFloat32():
            self._wanted = [source(torch.tensor([row]))[0] for row in self._rows]

    def measure(self, folder: Path, device: object) -> Quality:
        if self._task == GENERATION:
            run = functools.partial(_decode, onnx_ops.Generator(folder, device=device))
        else:
            run = functools.partial(_encode, onnx_ops.session(folder / MODEL_FILE, device=device))
        pairs = ((run(row), wanted) for row, wanted in zip(self._rows, self._wanted, strict=True))
        if self._task == FEATURES:
            cosines = torch.cat([torch.cosine_similarity(*pair, dim=-1) for pair in pairs])
            return Quality(self._text, cosine=_mean(cosines))
        if self._wanted[0].shape == (1,):
            ours, wanted = (torch.cat(scores).double() for scores in zip(*pairs, strict=True))
            spread = float(wanted.std(correction=0)) or 1.0
            return Quality(self._text, error=_mean((ours - wanted).abs()) / spread)
        divergences, equal = map(torch.cat, zip(*(_compare(*pair) for pair in pairs), strict=True))
        return Quality(self._text, max(_mean(divergences), 0.0), _mean(equal))


def _mean(values: Tensor) -> float:
    if not values.isfinite().all():
        raise ValueError("the quantised model's results are not finite; export it as float32")
    return float(values.double().mean())


def _compare(ours: Tensor, wanted: Tensor) -> tuple[Tensor, Tensor]:
    """For each distribution, the KL divergence and whether the likeliest entry is the same."""
    ours, wanted = (t.reshape(-1, t.shape[-1]).float().log_softmax(1) for t in (ours, wanted))
    terms = torch.where(wanted > -torch.inf, wanted.exp() * (wanted - ours), 0)
    return terms.sum(1), ours.argmax(1) == wanted.argmax(1)


def _decode(generator: onnx_ops.Generator, ids: list[int]) -> Tensor:
    """One token at a time, as in generation."""
    seen = []

    def force(new: list[int], logits: np.ndarray) -> np.ndarray:
        seen.append(logits)
        return np.arange(len(logits)) == ids[(len(new) + 1) % len(ids)]

    options: dict[str, Any] = {"repetition_penalty": 1.0, "logits_processor": force}
    generator.generate([ids[:1]], max_new_tokens=len(ids), **options)
    return torch.from_numpy(np.stack(seen))


def unpadded(ids: np.ndarray) -> dict[str, np.ndarray]:
    """All the inputs that an encoder may take."""
    return {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": 0 * ids}


def _encode(session: Any, row: list[int]) -> Tensor:
    feeds = unpadded(np.array([row]))
    first, *_ = session.run(None, {x.name: feeds[x.name] for x in session.get_inputs()})
    return torch.from_numpy(first[0])
