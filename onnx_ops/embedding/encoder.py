"""`Encoder`, which turns texts into vectors or logits."""

import os
import warnings
from collections.abc import Iterable, Iterator, Mapping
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
from onnx_ops.embedding.batches import Batch, Text
from onnx_ops.embedding.runner import CudaRunner, Feeds
from onnx_ops.generation.checks import whole_or_none
from onnx_ops.graph import files
from onnx_ops.graph.in_place import ModelFile
from onnx_ops.passes import tuning
from onnx_ops.runtime import cuda_driver, devices, sessions
from onnx_ops.runtime.memory import round_up

_BATCH_TOKENS = {"cpu": 2048, "cuda": 32768}
_WIDTH_STEP, _QUIET_SECONDS = 8, 2


class Encoder:
    """Runs an encoder's folder, as sentence-transformers runs its checkpoint. It is thread-safe.

    Args:
        device: as for `onnx_ops.session`.
        fused: False runs stock ONNX Runtime, without our library.
        options: ONNX Runtime's session options.
        max_length: a text is cut to this many tokens. None takes the checkpoint's limit.
        batch_tokens: about the most tokens in one run, padding included.
        cuda_graph: False replays no CUDA graph for short batches.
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
        cuda_graph: bool = True,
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
        self.max_length = max_length
        if self._settings.get("lower_case"):
            own = filter(None, [self.tokenizer.normalizer])
            self.tokenizer.normalizer = normalizers.Sequence([normalizers.Lowercase(), *own])
        with cuda_driver.TURN:
            self.device = devices.choose_device(device, fused=fused)
            if manifest.dtype == "bfloat16" and self.device.kind == "cpu":
                raise ValueError(f"{folder} is bfloat16, which ONNX Runtime runs only on CUDA")
            default = _BATCH_TOKENS[self.device.kind]
            self.batch_tokens = whole_or_none("batch_tokens", batch_tokens, 1) or default
            self._open(fused, options, cuda_graph)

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
        if isinstance(texts, tuple) and [type(text) for text in texts] == [str, str]:
            raise TypeError("texts is one pair; pass [pair], or a list to score each text alone")
        return self._run(texts, self._prompt(prompt_name, prompt), progress)

    @property
    def max_length(self) -> int:
        return self._max_length

    @max_length.setter
    def max_length(self, given: int | None) -> None:
        manifest, wanted = self.manifest, whole_or_none("max_length", given, 1)
        # With less room than its special tokens need, a tokenizer cuts nothing.
        least = self.tokenizer.num_special_tokens_to_add(is_pair=manifest.task != FEATURES) + 1
        if wanted is not None and not least <= wanted <= manifest.max_positions:
            raise ValueError(
                f"max_length is {wanted}; this model takes from {least} to {manifest.max_positions}"
            )
        limit = wanted or self._settings.get("max_length") or manifest.model_max_length
        self._max_length = min(limit or manifest.max_positions, manifest.max_positions)
        self.tokenizer.enable_truncation(self._max_length, direction=manifest.truncation_side)

    def _open(self, fused: bool, options: ort.SessionOptions | None, cuda_graph: bool) -> None:
        file = ModelFile(self._folder / MODEL_FILE)
        model = file.load()
        is_tuned = fused and self.device.kind == "cuda"
        # How many nodes of each type ONNX Runtime runs between attention nodes on CUDA
        self.unfused = tuning.tune(model, self.manifest.position_count) if is_tuned else {}
        if "pooling" in self.manifest.graphs:
            pooling.append(model, files.load(self._folder / POOLING_FILE))
        elif self.manifest.task == FEATURES:
            pooling.append(model, pooling.Pooling([self._settings.get("pooling", "mean")]).model())
        options = options or sessions.usual_options()

        def open_session(settings: dict[str, str]) -> ort.InferenceSession:
            return sessions.open_model(
                model,
                file.path,
                self.device,
                fused=fused,
                options=options,
                provider_options=settings,
            )

        self._runner = None
        if is_tuned:
            self._runner = CudaRunner(model, self.device, open_session, cuda_graph=cuda_graph)
        self.session = self._runner.session if self._runner else open_session({})

    def _run_batch(self, feeds: Feeds) -> npt.NDArray[np.float32]:
        if self._runner:
            return self._runner.run(feeds)
        return self.session.run(None, {x.name: feeds[x.name] for x in self.session.get_inputs()})[0]

    def _width(self, longest: int) -> int:
        """On CUDA, one graph serves several lengths."""
        return min(round_up(longest, _WIDTH_STEP), self.max_length) if self._runner else longest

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
        skipped, results = self._unpooled_tokens(prompt), np.empty((0, 0), np.float32)
        pad_id = self.manifest.pad_token_id or 0
        work = batches.batches(self.tokenizer, texts, self.batch_tokens, pad_id, self._width)
        for rows, tensors in work if len(texts) == 1 else _shown(work, len(texts), progress):
            weights = tensors["attention_mask"].astype(np.float32)
            if skipped:
                weights[:, :skipped] = 0
            if not self._settings.get("token_types", True):
                tensors["token_type_ids"][:] = 0
            found = self._run_batch({**tensors, pooling.WEIGHTS: weights})
            if not results.size:
                results = np.empty((len(texts), found.shape[1]), np.float32)
            results[rows] = found
        if not np.isfinite(results).all():
            raise FloatingPointError(
                f"the model's result for text {np.isfinite(results).all(1).argmin()} is not "
                "finite; if the model is float16, export it as float32 or bfloat16"
            )
        return results


def _shown(work: Iterable[Batch], texts: int, progress: bool | None) -> Iterator[Batch]:
    hidden = None if progress is None else not progress
    with tqdm(total=texts, unit="text", delay=_QUIET_SECONDS, disable=hidden) as bar:
        for batch in work:
            yield batch
            bar.update(len(batch[0]))
