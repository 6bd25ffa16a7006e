"""`Generator`, which turns prompts into tokens and text."""

import gc
import itertools
import os
import threading
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx_ir as ir
import onnxruntime as ort

from onnx_ops.artifact.manifest import GENERATION, MANIFEST_FILE, MODEL_FILE, Manifest
from onnx_ops.artifact.tokenizer import Codec, Pieces, Prompt, is_conversation
from onnx_ops.generation import DEFAULT_NEW_TOKENS
from onnx_ops.generation.batch import DEFAULT_CHUNK, NO_GRAPH, Batch
from onnx_ops.generation.checks import whole
from onnx_ops.generation.sampling import Sampler
from onnx_ops.generation.workspace import Workspace, round_up
from onnx_ops.graph import files
from onnx_ops.passes import decode_step
from onnx_ops.runtime import devices, sessions

Prompts = Iterable[Prompt]
# While ONNX Runtime captures a graph, no other thread of the process may allocate or synchronise.
_GPU_TURN = threading.Lock()


@dataclass(frozen=True)
class Result:
    """What one prompt generated. `text` is None if the folder has no tokenizer."""

    token_ids: list[int]
    text: str | None


@dataclass(frozen=True)
class Token:
    """One new token of prompt number `index`, and the text that it completes."""

    index: int
    token_id: int
    text: str | None


class Generator:
    """Generates with a folder written by `te_softmax.export_pretrained`.

    Args:
        device: as for `onnx_ops.session`.
        fused: False runs stock ONNX Runtime, without our library.
        capacity: cache slots per sequence. None fits the cache to each request.
        cuda_graph: whether the one-token step replays a CUDA graph. None means yes on CUDA
            with the library.
        options: ONNX Runtime's session options.
        prompt_chunk: a longer prompt runs this many tokens at a time, which bounds the memory.
        max_batch: more prompts than this run one batch after another, likewise.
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
        prompt_chunk: int = DEFAULT_CHUNK,
        max_batch: int | None = None,
    ) -> None:
        folder = Path(out_dir).expanduser()
        self.manifest = Manifest.read(folder)
        if self.manifest.task != GENERATION:
            raise ValueError(
                f"{folder} holds an encoder for {self.manifest.task}, which generates nothing; "
                f"open its {MODEL_FILE} with onnx_ops.session"
            )
        self.prompt_chunk = whole("prompt_chunk", prompt_chunk, 1)
        self.capacity = None if capacity is None else whole("capacity", capacity, 1, ", or None")
        self.max_batch = None if max_batch is None else whole("max_batch", max_batch, 1)
        with _GPU_TURN:
            self.device = devices.choose_device(device, fused=fused)
        on_gpu = self.device.kind == "cuda"
        if cuda_graph and not on_gpu:
            raise ValueError("cuda_graph=True needs device='cuda', but this runs on the CPU")
        if self.manifest.dtype == "bfloat16" and not on_gpu:
            raise ValueError(
                f"{folder} is bfloat16, for which ONNX Runtime has no CPU MatMul; run it on CUDA "
                "or export it as float32"
            )
        self.cuda_graph = on_gpu and fused if cuda_graph is None else cuda_graph
        self._codec = Codec(folder, self.manifest)
        self.tokenizer = self._codec.tokenizer
        if options is None:
            options = ort.SessionOptions()
            options.log_severity_level = 3  # it warns about shape arithmetic staying on the CPU
        path = folder / MODEL_FILE
        model = _tuned(path, self.manifest, options) if on_gpu and fused else path
        self._running = _GPU_TURN if on_gpu else threading.Lock()
        with self._running:
            self.session = sessions.open_session(
                model,
                self.device,
                fused=fused,
                options=options,
                provider_options={"enable_cuda_graph": str(int(self.cuda_graph))},
            )
        _check_sizes(self.session, self.manifest, folder)
        self._graph_ids = itertools.count(1)
        self._idle: list[Workspace] = []

    @property
    def provider(self) -> str:
        return str(self.session.get_providers()[0])

    def generate(
        self,
        prompts: Prompts,
        *,
        max_new_tokens: int = DEFAULT_NEW_TOKENS,
        temperature: float = 0.0,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
    ) -> list[Result]:
        """Continues a list of texts, token-id lists or conversations, as one batch.

        A conversation is a list of `{"role": ..., "content": ...}`, and is answered through the
        model's chat template.

        Temperature 0 is greedy, whatever `top_k` and `top_p` are.

        A sequence ends at its end-of-text token, which is in `token_ids` but not in `text`.
        """
        follows, tokens = self._request(prompts, max_new_tokens, temperature, top_k, top_p, seed)
        new: list[list[int]] = [[] for _ in follows]
        for index, token_id, _ in tokens:
            new[index].append(token_id)
        return [Result(ids, self._codec.decode(ids, follows[i])) for i, ids in enumerate(new)]

    def stream(
        self,
        prompts: Prompts,
        *,
        max_new_tokens: int = DEFAULT_NEW_TOKENS,
        temperature: float = 0.0,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
    ) -> Iterator[Token]:
        """Like `generate`, token by token. A prompt's pieces of text join to its whole text."""
        follows, tokens = self._request(prompts, max_new_tokens, temperature, top_k, top_p, seed)
        pieces = [Pieces(self._codec, follows_text) for follows_text in follows]
        return (Token(i, token, pieces[i].add(token, is_last)) for i, token, is_last in tokens)

    def new_batch(self, size: int, capacity: int) -> Batch:
        """Fresh buffers for driving the model step by step."""
        size, capacity = whole("size", size, 1), whole("capacity", capacity, 1)
        return self._batch(size, capacity, Workspace(self.device))

    def _request(
        self, prompts: Prompts, max_new_tokens: int, *sampling: Any
    ) -> tuple[list[bool], Iterator[tuple[int, int, bool]]]:
        """Checks everything at once. Returns whether each result continues a text, and the work."""
        if isinstance(prompts, str | bytes | Mapping):
            raise TypeError(f"prompts is a {type(prompts).__name__}; pass a list of prompts")
        prompts, limit = list(prompts), whole("max_new_tokens", max_new_tokens, 0)
        encoded = [self._codec.encode(f"prompt {i}", prompt) for i, prompt in enumerate(prompts)]
        self._require_room([len(ids) for ids in encoded], limit)
        tokens = self._tokens(encoded, limit, Sampler(len(encoded), *sampling))
        return [not is_conversation(prompt) for prompt in prompts], tokens

    def _batch(self, size: int, capacity: int, workspace: Workspace) -> Batch:
        graph_id = next(self._graph_ids) if self.cuda_graph else NO_GRAPH
        model = self.session, self.manifest, self.device
        return Batch(*model, size, capacity, graph_id, self.prompt_chunk, workspace)

    def _tokens(
        self, prompts: list[list[int]], limit: int, sample: Sampler
    ) -> Iterator[tuple[int, int, bool]]:
        """Yields the prompt's index, its new token, and whether that is its last."""
        size = self.max_batch or max(len(prompts), 1)
        for first in range(0, len(prompts) if limit else 0, size):
            part = slice(first, first + size)
            for index, token, last in self._batch_tokens(prompts[part], limit, sample.of(part)):
                yield first + index, token, last

    def _batch_tokens(
        self, prompts: list[list[int]], limit: int, sample: Sampler
    ) -> Iterator[tuple[int, int, bool]]:
        capacity = self.capacity or _capacity_for(max(map(len, prompts)) + limit - 1)
        tokens, unfinished = [0] * len(prompts), list(range(len(prompts)))
        with self._running:  # a request owns a workspace until it ends, so streams can interleave
            workspace = self._idle.pop() if self._idle else Workspace(self.device)
        try:
            for count in range(1, limit + 1):
                with self._running:
                    if count == 1:
                        batch = self._batch(len(prompts), capacity, workspace)
                        batch.feed_prompts(prompts, sample)
                    else:
                        batch.feed(tokens, sample)
                    picked = batch.pick(sample, unfinished)
                for index, token in picked.items():
                    tokens[index] = token
                    last = count == limit or token in self.manifest.eos_token_ids
                    if last:
                        unfinished.remove(index)
                    yield index, token, last
                if not unfinished:
                    return
        finally:
            if self.device.kind == "cuda":
                self._idle.append(workspace)

    def _require_room(self, lengths: list[int], max_new_tokens: int) -> None:
        longest = max(lengths, default=0)
        limits = {
            "the model's context": self.manifest.max_positions,
            "the cache's capacity": self.capacity,
        }
        for what, limit in limits.items():
            # The last new token is never fed back, so it needs no slot.
            if lengths and limit is not None and longest + max(max_new_tokens - 1, 0) > limit:
                advice = (
                    f"ask for at most {limit - longest + 1} new tokens"
                    if longest <= limit
                    else "shorten the prompt"
                )
                raise ValueError(
                    f"the {longest} tokens of prompt {lengths.index(longest)} and {max_new_tokens} "
                    f"new ones exceed {what} of {limit}; {advice}"
                )


def _capacity_for(slots: int) -> int:
    """Rounded up by at most a quarter, so that a few CUDA graphs serve every length."""
    next_power_of_two = 2 ** slots.bit_length()
    return round_up(slots, max(128, next_power_of_two // 8))


def _check_sizes(session: ort.InferenceSession, manifest: Manifest, folder: Path) -> None:
    pasts = [arg for arg in session.get_inputs() if arg.name.startswith("past.")]
    found = {arg.name: (arg.type, arg.shape[1::2]) for arg in pasts}
    cache = f"tensor({manifest.dtype.removesuffix('32')})", [manifest.kv_heads, manifest.head_size]
    vocabulary = session.get_outputs()[0].shape[-1]
    has_other_vocabulary = isinstance(vocabulary, int) and vocabulary != manifest.vocab_size
    if found != dict.fromkeys(manifest.cache_names("past"), cache) or has_other_vocabulary:
        raise ValueError(
            f"{folder / MANIFEST_FILE} does not describe the {MODEL_FILE} beside it; export the "
            "model again"
        )


def _tuned(path: Path, manifest: Manifest, options: ort.SessionOptions) -> bytes:
    """Weights that lie beside the file stay there."""
    model = files.load(path)
    decode_step.tune(model, manifest.max_positions)
    options.add_session_config_entry(
        "session.model_external_initializers_file_folder_path", str(files.weights_folder(path))
    )
    tuned = ir.to_proto(model).SerializeToString()
    del model
    gc.collect()  # a graph is full of cycles, which would hold on to a copy of the weights
    return tuned
