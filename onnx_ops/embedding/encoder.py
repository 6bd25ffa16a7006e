"""`Encoder`, which turns texts into vectors or logits."""

import os
import warnings
from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np
import numpy.typing as npt
import onnxruntime as ort
from tokenizers import normalizers
from tqdm import tqdm

from onnx_ops.artifact.manifest import (
    FEATURES,
    MODEL_FILE,
    POOLING_FILE,
    SEQUENCE_CLASSIFICATION,
    Manifest,
)
from onnx_ops.artifact.tokenizer import load_tokenizer
from onnx_ops.embedding import batches, pooling
from onnx_ops.embedding.batches import Text
from onnx_ops.generation.checks import whole_or_none
from onnx_ops.graph import files
from onnx_ops.graph.in_place import ModelFile
from onnx_ops.passes import tuning
from onnx_ops.runtime import cuda_driver, devices, sessions

_BATCH_TOKENS = {"cpu": 2048, "cuda": 32768}
_QUIET_SECONDS = 2


class Encoder:
    """Runs an encoder's folder, as sentence-transformers runs its checkpoint. It is thread-safe.

    Args:
        device: as for `onnx_ops.session`.
        fused: False runs stock ONNX Runtime, without our library.
        options: ONNX Runtime's session options.
        max_length: a text is cut to this many tokens. None takes the checkpoint's limit.
        batch_tokens: about the most tokens in one run, padding included.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str],
        *,
        device: object = None,
        fused: bool = True,
        options: ort.SessionOptions | None = None,
        max_length: int | None = None,
        batch_tokens: int | None = None,
    ) -> None:
        self._folder = folder = Path(folder).expanduser()
        self.manifest = manifest = Manifest.read(folder)
        self._settings = manifest.sentences or {}
        if manifest.task not in (FEATURES, SEQUENCE_CLASSIFICATION):
            raise ValueError(
                f"{folder} is for {manifest.task}, and an Encoder needs {FEATURES} or "
                f"{SEQUENCE_CLASSIFICATION}; export the model again with one of those as its task"
            )
        if refusal := self._settings.get("refusal"):
            raise ValueError(f"cannot follow the checkpoint of {folder}: {refusal}")
        if manifest.sentences is None and manifest.task == FEATURES:
            warnings.warn(
                f"{folder} does not record how its checkpoint pools, so its vectors are plain "
                "means; export it again",
                stacklevel=2,
            )
        if self._settings.get("is_guess"):
            warnings.warn(
                f"{folder} was exported from a loaded model, which does not say how it pools, so "
                f"it pools by {self._settings['pooling']!r}; to follow a SentenceTransformer, save "
                "that and export its folder",
                stacklevel=2,
            )
        sessions.warn_if_quantised_runs_slowly(manifest.weights)
        self.tokenizer = load_tokenizer(folder)
        self._limit_length(whole_or_none("max_length", max_length, 1))
        if self._settings.get("lower_case"):
            own = filter(None, [self.tokenizer.normalizer])
            self.tokenizer.normalizer = normalizers.Sequence([normalizers.Lowercase(), *own])
        with cuda_driver.TURN:
            self.device = devices.choose_device(device, fused=fused)
            if manifest.dtype == "bfloat16" and self.device.kind == "cpu":
                raise ValueError(f"{folder} is bfloat16, which ONNX Runtime runs only on CUDA")
            default = _BATCH_TOKENS[self.device.kind]
            self.batch_tokens = whole_or_none("batch_tokens", batch_tokens, 1) or default
            self.session = self._open(fused, options)

    @property
    def provider(self) -> str:
        return self.device.provider

    def embed(
        self,
        texts: Iterable[str],
        *,
        prompt_name: str | None = None,
        prompt: str | None = None,
        progress: bool | None = None,
    ) -> npt.NDArray[np.float32]:
        """`[texts, size]`, pooled and normalised as the checkpoint says.

        Args:
            prompt_name: which of the checkpoint's prompts goes before each text, such as "query".
                None takes its default, if it has one.
            prompt: a text to put there instead.
            progress: whether long work shows a bar on standard error. None means on a terminal.
        """
        if self.manifest.task != FEATURES:
            raise ValueError(
                f"{self._folder} holds a classifier; call logits, or export with task='{FEATURES}'"
            )
        vectors = self._run(texts, self._prompt(prompt_name, prompt), progress)
        return np.ascontiguousarray(vectors[:, : self._settings.get("size")])

    def logits(
        self,
        texts: Iterable[Text],
        *,
        prompt_name: str | None = None,
        prompt: str | None = None,
        progress: bool | None = None,
    ) -> npt.NDArray[np.float32]:
        """`[texts, labels]`, for texts or pairs, before any sigmoid or softmax. See `embed`."""
        if self.manifest.task != SEQUENCE_CLASSIFICATION:
            raise ValueError(f"{self._folder} has no classifier's or reranker's head; call embed")
        return self._run(texts, self._prompt(prompt_name, prompt), progress)

    def _limit_length(self, wanted: int | None) -> None:
        manifest, least = self.manifest, self.tokenizer.num_special_tokens_to_add(False) + 1
        if wanted is not None and not least <= wanted <= manifest.max_positions:
            raise ValueError(
                f"max_length is {wanted}; this model takes from {least} to {manifest.max_positions}"
            )
        limit = wanted or self._settings.get("max_length") or manifest.model_max_length
        self.max_length = min(limit or manifest.max_positions, manifest.max_positions)
        self.tokenizer.enable_truncation(self.max_length, direction=manifest.truncation_side)

    def _open(self, fused: bool, options: ort.SessionOptions | None) -> ort.InferenceSession:
        file = ModelFile(self._folder / MODEL_FILE)
        model = file.load()
        if fused and self.device.kind == "cuda":
            tuning.tune(model, self.manifest.position_count)
        if "pooling" in self.manifest.graphs:
            pooling.append(model, files.load(self._folder / POOLING_FILE))
        elif self.manifest.task == FEATURES:
            pooling.append(model, pooling.Pooling([self._settings.get("pooling", "mean")]).model())
        if options is None:
            options = ort.SessionOptions()
            options.log_severity_level = 3  # it warns about shape arithmetic staying on the CPU
            options.enable_mem_pattern = False  # it would keep one for each shape of batch
        return sessions.open_model(model, file.path, self.device, fused=fused, options=options)

    def _prompt(self, name: str | None, prompt: str | None) -> str:
        if prompt is not None and name is not None:
            raise ValueError("give prompt or prompt_name, not both")
        prompts = self._settings.get("prompts", {})
        if prompt is not None or (name := name or self._settings.get("default_prompt")) is None:
            return prompt or ""
        if name not in prompts:
            known = f"only {', '.join(map(repr, prompts))}" if prompts else "none; pass prompt"
            raise ValueError(f"prompt_name is {name!r}, but the checkpoint has {known}")
        return prompts[name] or ""

    def _unpooled_tokens(self, prompt: str) -> int:
        if not prompt or self._settings.get("pools_prompt", True):
            return 0
        encoded = self.tokenizer.encode(prompt)
        return len(encoded) - sum(encoded.special_tokens_mask[-1:])

    def _run(
        self, given: Iterable[Text], prompt: str, progress: bool | None
    ) -> npt.NDArray[np.float32]:
        if isinstance(given, str | bytes | Mapping):
            raise TypeError(f"texts is a {type(given).__name__}; pass a list of texts")
        side, pairs = self.manifest.truncation_side, self.manifest.task != FEATURES
        texts = [batches.checked(*text, prompt, side, pairs=pairs) for text in enumerate(given)]
        if not texts:
            return self._run([""], "", False)[:0]
        names, skipped = [x.name for x in self.session.get_inputs()], self._unpooled_tokens(prompt)
        pad_id, results = self.manifest.pad_token_id or 0, np.empty((0, 0), np.float32)
        hidden = None if progress is None else not progress
        with tqdm(total=len(texts), unit="text", delay=_QUIET_SECONDS, disable=hidden) as bar:
            for rows, tensors in batches.batches(self.tokenizer, texts, self.batch_tokens, pad_id):
                weights = tensors["attention_mask"].astype(np.float32)
                weights[:, :skipped] = 0
                tensors["token_type_ids"] *= self._settings.get("token_types", True)
                feeds = {**tensors, pooling.WEIGHTS: weights}
                (found,) = self.session.run(None, {name: feeds[name] for name in names})
                if not results.size:
                    results = np.empty((len(texts), found.shape[1]), np.float32)
                results[rows] = found
                bar.update(len(rows))
        return results
