"""`Generator`, which turns prompts into tokens and text."""

import collections.abc
import itertools
import os
import threading
import warnings
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime as ort

from onnx_ops.artifact.manifest import GENERATION, MODEL_FILE, Manifest
from onnx_ops.artifact.pieces import Pieces
from onnx_ops.artifact.tokenizer import Codec, Prompt, is_conversation
from onnx_ops.generation import DEFAULT_NEW_TOKENS, checkpoint
from onnx_ops.generation.answers import (
    Answer,
    Result,
    Token,
    require_visible,
    stop_texts,
    tokens_of,
)
from onnx_ops.generation.batch import DEFAULT_CHUNK, NO_GRAPH, Batch
from onnx_ops.generation.checks import whole, whole_or_none
from onnx_ops.generation.engine import Engine, Runner
from onnx_ops.generation.loading import Loader
from onnx_ops.generation.pages import Pages
from onnx_ops.generation.request import Call, LogitsProcessor, Request
from onnx_ops.generation.sampling import Sampling
from onnx_ops.generation.scheduler import Scheduler
from onnx_ops.generation.unpaged import UnpagedRunner
from onnx_ops.graph.in_place import ModelFile
from onnx_ops.passes.paging import NotPageableError
from onnx_ops.runtime import cuda_driver, devices, sessions

Prompts = Iterable[Prompt]
MOST_RUNNING = 256  # requests in one step, each of which has a row of logits


class _Default(float):
    """Tells an argument that was left out from the same number, given."""


class _DefaultCount(int):
    """Likewise."""


_NOT_GIVEN, _USUAL_CHUNK = _Default(0.0), _DefaultCount(DEFAULT_CHUNK)
# With no answer waiting for its next token, a GPU with this much free memory takes larger steps.
_IDLE_CHUNK, _ROOMY_BYTES = 8192, 2**34


class Generator:
    """Generates with a folder written by `te_softmax.export_pretrained`. It is thread-safe.

    Args:
        device: as for `onnx_ops.session`.
        fused: False runs stock ONNX Runtime, without our library.
        capacity: the most tokens that one request may hold. None is the model's context.
        cuda_graph: whether steps replay CUDA graphs. None means yes on CUDA with the library.
        options: ONNX Runtime's session options.
        prompt_chunk: about the most tokens in one step. A longer prompt takes several.
        max_batch: the most requests that run at a time, up to 256. The others wait.
        cache_tokens: the most tokens that the cache holds, for all requests together. None grows
            it as the running requests need.
        reuse_prefixes: False computes every prompt in full.
        invariant: on CUDA, a request's logits have the same bits alone and in any batch.
    """

    def __init__(
        self,
        out_dir: str | os.PathLike[str],
        *,
        device: object = None,
        fused: bool = True,
        capacity: int | None = None,
        cuda_graph: bool | None = None,
        options: ort.SessionOptions | None = None,
        prompt_chunk: int = _USUAL_CHUNK,
        max_batch: int | None = None,
        cache_tokens: int | None = None,
        reuse_prefixes: bool = True,
        invariant: bool = False,
    ) -> None:
        folder = Path(out_dir).expanduser()
        self.manifest = Manifest.read(folder)
        if self.manifest.task != GENERATION:
            raise ValueError(
                f"{folder} holds an encoder for {self.manifest.task}, which generates nothing; "
                f"open it with onnx_ops.Encoder, or its {MODEL_FILE} with onnx_ops.session"
            )
        self.prompt_chunk = whole("prompt_chunk", prompt_chunk, 1)
        self.capacity = whole_or_none("capacity", capacity, 1)
        self.max_batch = whole_or_none("max_batch", max_batch, 1)
        self.cache_tokens = whole_or_none("cache_tokens", cache_tokens, 1)
        self.reuse_prefixes = reuse_prefixes
        with cuda_driver.TURN:
            self.device = devices.choose_device(device, fused=fused)
        on_gpu = self.device.kind == "cuda"
        self._has_room_for_long_steps = (
            prompt_chunk is _USUAL_CHUNK
            and on_gpu
            and fused
            and cuda_driver.free_bytes(self.device.index) > _ROOMY_BYTES
        )
        if cuda_graph and not on_gpu:
            raise ValueError("cuda_graph=True needs device='cuda', but this runs on the CPU")
        if self.manifest.dtype == "bfloat16" and not on_gpu:
            raise ValueError(
                f"{folder} is bfloat16, for which ONNX Runtime has no CPU MatMul; run it on CUDA "
                "or export it as float32"
            )
        if invariant and not (on_gpu and fused):
            raise ValueError(
                "invariant=True needs device='cuda' and fused=True: ONNX Runtime's own matrix "
                "products round a row differently in each batch"
            )
        if cuda_graph and not fused:
            warnings.warn(
                "with fused=False only the steps of new_batch replay a CUDA graph: paged attention "
                "in standard operators cannot be captured",
                stacklevel=2,
            )
        checkpoint.warn_of_the_rest(self.manifest)
        sessions.warn_if_quantised_runs_slowly(self.manifest.weights)
        self.cuda_graph = on_gpu and fused if cuda_graph is None else cuda_graph
        self._codec = Codec(folder, self.manifest)
        self.tokenizer = self._codec.tokenizer
        file = ModelFile(folder / MODEL_FILE)
        self._loader = Loader(
            file, self.manifest, self.device, fused, self.cuda_graph, invariant, options
        )
        self._graph_ids, self._opening = itertools.count(1), threading.Lock()
        self._session: ort.InferenceSession | None = None
        self._engine: Engine | None = self._new_engine()
        self._is_engine_used = False

    @property
    def provider(self) -> str:
        return self.device.provider

    @property
    def unfused(self) -> dict[str, int]:
        """With our library on CUDA, how many nodes of each type in the layers are not ours."""
        return dict(self._loader.unfused)

    @property
    def session(self) -> ort.InferenceSession:
        """A session with the tensors of `model.onnx`, for `new_batch`. Opened on first use."""
        with self._opening:
            if self._session is None:
                if not self._is_engine_used:
                    self._engine = None  # a program that needs only this holds the weights once
                self._session = self._loader.whole()
            return self._session

    def generate(
        self,
        prompts: Prompts,
        *,
        max_new_tokens: int | Sequence[int] = DEFAULT_NEW_TOKENS,
        temperature: float = _NOT_GIVEN,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
        min_p: float | None = None,
        repetition_penalty: float | None = None,
        presence_penalty: float = 0.0,
        frequency_penalty: float = 0.0,
        checkpoint_sampling: bool = False,
        stop: str | Sequence[str] | None = None,
        logprobs: int | None = None,
        logits_processor: LogitsProcessor | None = None,
        tools: Sequence[Mapping[str, Any]] | None = None,
        template_options: Mapping[str, Any] | None = None,
        skip_special_tokens: bool = True,
    ) -> list[Result]:
        """Continues a list of texts, token-id lists or conversations, as `stream` does."""
        options = {
            name: value for name, value in locals().items() if name not in ("self", "prompts")
        }
        prompts = _listed(prompts)
        answers: list[list[Token]] = [[] for _ in prompts]
        for token in self.stream(prompts, **options):
            answers[token.index].append(token)
        return [
            Result(
                [token.token_id for token in tokens],
                self.tokenizer and "".join(token.text or "" for token in tokens),
                tokens[-1].finish_reason if tokens else "length",
                None if logprobs is None else [token.logprobs or {} for token in tokens],
                tokens[-1].reused_tokens if tokens else 0,
            )
            for tokens in answers
        ]

    def stream(
        self,
        prompts: Prompts,
        *,
        max_new_tokens: int | Sequence[int] = DEFAULT_NEW_TOKENS,
        temperature: float = _NOT_GIVEN,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
        min_p: float | None = None,
        repetition_penalty: float | None = None,
        presence_penalty: float = 0.0,
        frequency_penalty: float = 0.0,
        checkpoint_sampling: bool = False,
        stop: str | Sequence[str] | None = None,
        logprobs: int | None = None,
        logits_processor: LogitsProcessor | None = None,
        tools: Sequence[Mapping[str, Any]] | None = None,
        template_options: Mapping[str, Any] | None = None,
        skip_special_tokens: bool = True,
    ) -> collections.abc.Generator[Token, None, None]:
        """Like `generate`, token by token. Closing it ends its requests and frees their pages.

        A conversation is a list of messages, and is answered through the model's chat template.
        A sequence ends at its end-of-text token, which is among its tokens but not in its text.

        Args:
            max_new_tokens: one number, or one for each prompt.
            temperature: 0 is greedy, whatever `top_k`, `top_p` and `min_p` are.
            repetition_penalty: as in transformers. None takes the checkpoint's.
            presence_penalty: is taken off the logit of each token that the answer already has.
            frequency_penalty: likewise, for each time that it has it.
            checkpoint_sampling: samples, with the checkpoint's settings for those not given here.
            stop: the text ends before the first of these.
            logprobs: report the picked token's log-probability, and those of this many likeliest.
            logits_processor: gets a sequence's new tokens and its logits, and returns logits.
            tools: JSON schemas, for the chat template.
            template_options: more variables for the chat template.
            skip_special_tokens: False keeps their text.
        """
        prompts, stops = _listed(prompts), stop_texts(stop)
        if stops and self.tokenizer is None:
            raise ValueError("stop needs a tokenizer, and this folder has none")
        if skip_special_tokens and stops and self._codec.vocabulary:
            require_visible(stops, self._codec.vocabulary.special.values())
        if logits_processor is not None and not callable(logits_processor):
            raise TypeError(f"logits_processor is {logits_processor!r}; expected a function")
        if (tools or template_options) and prompts and not any(map(is_conversation, prompts)):
            raise ValueError(
                "tools and template_options are for conversations, and no prompt is one"
            )
        choice: dict[str, Any] = {
            "temperature": temperature,
            "top_k": top_k,
            "top_p": top_p,
            "min_p": min_p,
        }
        if checkpoint_sampling:
            choice["temperature"] = None if temperature is _NOT_GIVEN else temperature
            choice = checkpoint.sampling(self.manifest) | {
                k: v for k, v in choice.items() if v is not None
            }
        if repetition_penalty is None:
            repetition_penalty = checkpoint.repetition_penalty(self.manifest)
        call = Call(
            Sampling(
                **choice,
                repetition_penalty=repetition_penalty,
                presence_penalty=presence_penalty,
                frequency_penalty=frequency_penalty,
            ),
            np.random.SeedSequence(whole_or_none("seed", seed, 0)),
            frozenset(self.manifest.eos_token_ids),
            whole_or_none("logprobs", logprobs, 0),
            logits_processor,
        )

        engine, answers = self._used_engine(), {}
        for index, limit in enumerate(_limits(max_new_tokens, len(prompts))):
            ids = self._codec.tokens(f"prompt {index}", prompts[index], tools, template_options)
            self._require_room(engine, index, len(ids), limit)
            if limit:
                call.waiting.append(request := Request(call, index, ids, limit))
                pieces = Pieces(
                    self._codec, not is_conversation(prompts[index]), skip_special_tokens
                )
                answers[index] = Answer(request, pieces, stops)
        return tokens_of(engine.serve(call), answers)

    def encode(
        self,
        prompt: Prompt,
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        template_options: Mapping[str, Any] | None = None,
    ) -> list[int]:
        """The token ids that `generate` would run for one prompt."""
        return self._codec.tokens("the prompt", prompt, tools, template_options).tolist()

    def new_batch(self, size: int, capacity: int) -> Batch:
        """Fresh buffers for driving `model.onnx` step by step. They ignore a `cache_dtype`."""
        size, capacity = whole("size", size, 1), whole("capacity", capacity, 1)
        graph_id = next(self._graph_ids) if self.cuda_graph else NO_GRAPH
        model = self.session, self.manifest, self.device
        return Batch(*model, size, capacity, graph_id, self.prompt_chunk)

    def _used_engine(self) -> Engine:
        if not self._is_engine_used or self._engine is None:
            with self._opening:
                self._engine, self._is_engine_used = self._engine or self._new_engine(), True
        self._engine.scheduler.limit(*self._step_limits())  # a program may have set them since
        return self._engine

    def _step_limits(self) -> tuple[int, int, int]:
        running = whole_or_none("max_batch", self.max_batch, 1) or MOST_RUNNING
        chunk = whole("prompt_chunk", self.prompt_chunk, 1)
        may_be_long = self._has_room_for_long_steps and chunk == DEFAULT_CHUNK
        return min(running, MOST_RUNNING), chunk, _IDLE_CHUNK if may_be_long else chunk

    def _new_engine(self) -> Engine:
        runner: Runner
        try:
            runner, pages = self._loader.paged(self.cache_tokens, self.reuse_prefixes)
        except NotPageableError as error:
            ignored = (
                "cache_tokens and cache_dtype do"
                if self.manifest.cache_dtype
                else "cache_tokens does"
            )
            warnings.warn(
                f"{self._loader.file.path} was changed after its export: {error}. So "
                f"each request runs by itself, no prefix is reused, and {ignored} nothing",
                stacklevel=3,
            )
            self._session = self._session or self._loader.whole()
            runner, pages = (
                UnpagedRunner(self._session, self.manifest, self.device),
                Pages([], 1, reuses=False, shift_of=self.manifest.position_shift),
            )
        return Engine(Scheduler(pages, *self._step_limits()), runner)

    def _require_room(self, engine: Engine, index: int, length: int, max_new_tokens: int) -> None:
        limits = {
            "the model's context": self.manifest.max_positions,
            "the cache's capacity": self.capacity,
            "the cache's size": engine.scheduler.pages.most_tokens(),
        }
        for what, limit in limits.items():
            # The last new token is never fed back, so it needs no slot.
            if limit is not None and length + max(max_new_tokens - 1, 0) > limit:
                advice = (
                    f"ask for at most {limit - length + 1} new tokens"
                    if length <= limit
                    else "shorten the prompt"
                )
                raise ValueError(
                    f"the {length} tokens of prompt {index} and {max_new_tokens} new ones exceed "
                    f"{what} of {limit}; {advice}"
                )


def _listed(prompts: Prompts) -> list[Prompt]:
    if isinstance(prompts, str | bytes | Mapping):
        raise TypeError(f"prompts is a {type(prompts).__name__}; pass a list of prompts")
    return list(prompts)


def _limits(max_new_tokens: int | Sequence[int], count: int) -> list[int]:
    if not isinstance(max_new_tokens, list | tuple | range | np.ndarray):
        return [whole("max_new_tokens", max_new_tokens, 0)] * count
    if len(max_new_tokens) != count:
        raise ValueError(f"max_new_tokens has {len(max_new_tokens)} numbers, for {count} prompts")
    return [whole("max_new_tokens", limit, 0) for limit in max_new_tokens]
