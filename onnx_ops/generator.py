"""Text generation from an exported folder."""

import contextlib
import itertools
import numbers
import os
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import onnx_ir as ir
import onnxruntime as ort
from tokenizers import Tokenizer

from onnx_ops import chat, files, runtime
from onnx_ops.batch import DEFAULT_CHUNK, NO_GRAPH, Batch
from onnx_ops.folder import GENERATION, MODEL_FILE, TOKENIZER_FILE, Manifest
from onnx_ops.rewrites import decode_step
from onnx_ops.sampling import Sampler
from onnx_ops.workspace import Workspace

Prompt = str | Iterable[int] | Sequence[chat.Message]
Prompts = Iterable[Prompt]
DEFAULT_NEW_TOKENS = 32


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
    ) -> None:
        folder = Path(out_dir)
        self.manifest = Manifest.read(folder)
        if self.manifest.task != GENERATION:
            raise ValueError(
                f"{folder} holds an encoder for {self.manifest.task}, which generates nothing; "
                f"open its {MODEL_FILE} with onnx_ops.session"
            )
        if not _is_whole(prompt_chunk, 1):
            raise ValueError(f"prompt_chunk is {prompt_chunk!r}; expected a whole number from 1")
        self.device = runtime.choose_device(device, fused=fused)
        on_gpu = self.device.kind == "cuda"
        if capacity is not None and not _is_whole(capacity, 1):
            raise ValueError(f"capacity is {capacity!r}; expected a whole number from 1, or None")
        if cuda_graph and not on_gpu:
            raise ValueError("cuda_graph=True needs device='cuda', but this runs on the CPU")
        if self.manifest.dtype == "bfloat16" and not on_gpu:
            raise ValueError(
                f"{folder} is bfloat16, for which ONNX Runtime has no CPU MatMul; run it on CUDA "
                "or export it as float32"
            )
        self.capacity, self.prompt_chunk = capacity, prompt_chunk
        self.cuda_graph = on_gpu and fused if cuda_graph is None else cuda_graph
        self.tokenizer = (
            _read_tokenizer(folder / TOKENIZER_FILE) if self.manifest.has_tokenizer else None
        )
        if options is None:
            options = ort.SessionOptions()
            options.log_severity_level = 3  # it warns about shape arithmetic staying on the CPU
        model = folder / MODEL_FILE
        self.session = runtime.open_session(
            _tuned(model, self.manifest, options) if on_gpu and fused else model,
            self.device,
            fused=fused,
            options=options,
            provider_options={"enable_cuda_graph": str(int(self.cuda_graph))},
        )
        self._graph_ids = itertools.count(1)
        self._idle: list[Workspace] = []
        self._running = threading.Lock()  # captured graphs share the session's stream and arena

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

        A sequence ends at its end-of-text token, which is in `token_ids` but not in `text`.
        """
        encoded = self._encode(prompts, max_new_tokens)
        sample = Sampler(len(encoded), temperature, top_k, top_p, seed)
        new: list[list[int]] = [[] for _ in encoded]
        for index, token_id, _ in self._tokens(encoded, max_new_tokens, sample):
            new[index].append(token_id)
        return [Result(ids, self._decode(ids)) for ids in new]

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
        encoded = self._encode(prompts, max_new_tokens)
        sample = Sampler(len(encoded), temperature, top_k, top_p, seed)
        return self._with_text(self._tokens(encoded, max_new_tokens, sample), len(encoded))

    def new_batch(self, size: int, capacity: int) -> Batch:
        """Fresh buffers for driving the model step by step."""
        for name, count in (("size", size), ("capacity", capacity)):
            if not _is_whole(count, 1):
                raise ValueError(f"{name} is {count!r}; expected a whole number from 1")
        return self._batch(size, capacity, Workspace(self.device))

    def _batch(self, size: int, capacity: int, workspace: Workspace) -> Batch:
        graph_id = next(self._graph_ids) if self.cuda_graph else NO_GRAPH
        model = self.session, self.manifest, self.device
        return Batch(*model, size, capacity, graph_id, self.prompt_chunk, workspace)

    @contextlib.contextmanager
    def _workspace(self) -> Iterator[Workspace]:
        """A request owns one until it ends, so streams can be interleaved."""
        with self._running:
            workspace = self._idle.pop() if self._idle else Workspace(self.device)
        try:
            yield workspace
        finally:
            if self.cuda_graph:
                self._idle.append(workspace)

    def _tokens(
        self, prompts: list[list[int]], limit: int, sample: Sampler
    ) -> Iterator[tuple[int, int, bool]]:
        """Yields the prompt's index, its new token, and whether that is its last."""
        if not prompts or limit == 0:
            return
        capacity = self.capacity or _capacity_for(max(map(len, prompts)) + int(limit) - 1)
        tokens, unfinished = [0] * len(prompts), list(range(len(prompts)))
        with self._workspace() as workspace:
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

    def _with_text(
        self, tokens: Iterator[tuple[int, int, bool]], sequences: int
    ) -> Iterator[Token]:
        # Each sequence's tokens whose text was given out last, and those since.
        shown: list[list[int]] = [[] for _ in range(sequences)]
        pending: list[list[int]] = [[] for _ in range(sequences)]
        for index, token_id, last in tokens:
            pending[index].append(token_id)
            text = self._decode(shown[index] + pending[index])
            if text is not None and text.endswith("\ufffd") and not last:
                text = ""  # part of a character
            elif text is not None:
                text = text[len(self._decode(shown[index]) or "") :]
                shown[index], pending[index] = pending[index], []
            yield Token(index, token_id, text)

    def _decode(self, ids: list[int]) -> str | None:
        if self.tokenizer is None:
            return None
        return str(self.tokenizer.decode([i for i in ids if i not in self.manifest.eos_token_ids]))

    def _encode(self, prompts: Prompts, max_new_tokens: int) -> list[list[int]]:
        if isinstance(prompts, str | bytes):
            raise TypeError("prompts is one text; pass a list of them, such as [text]")
        if not _is_whole(max_new_tokens, 0):
            raise ValueError(
                f"max_new_tokens is {max_new_tokens!r}; expected a whole number from 0"
            )
        encoded = [self._token_ids(number, prompt) for number, prompt in enumerate(prompts)]
        longest = max(map(len, encoded), default=0)
        limits = {
            "the model's context": self.manifest.max_positions,
            "the cache's capacity": self.capacity,
        }
        for what, limit in limits.items():
            # The last new token is never fed back, so it needs no slot.
            if limit is not None and longest + max(max_new_tokens - 1, 0) > limit:
                advice = (
                    f"ask for at most {limit - longest + 1} new tokens"
                    if longest <= limit
                    else "shorten the prompt"
                )
                raise ValueError(
                    f"a prompt of {longest} tokens and {max_new_tokens} new tokens exceed {what} "
                    f"of {limit}; {advice}"
                )
        return encoded

    def _tokenize(self, number: int, text: str, add_special_tokens: bool) -> list[int]:
        if self.tokenizer is None:
            raise ValueError(
                "this folder has no tokenizer; pass token ids, or export with tokenizer="
            )
        if text.encode(errors="replace").decode() != text:
            raise ValueError(f"prompt {number} is not valid Unicode; pass it as UTF-8")
        return self.tokenizer.encode(text, add_special_tokens=add_special_tokens).ids

    def _token_ids(self, number: int, prompt: Prompt) -> list[int]:
        ids: Sequence[object]
        if isinstance(prompt, str):
            ids = self._tokenize(number, prompt, add_special_tokens=True)
        elif isinstance(prompt, Sequence) and any(isinstance(part, Mapping) for part in prompt):
            text = chat.render(self.manifest, prompt)  # type: ignore[arg-type]
            ids = self._tokenize(number, text, add_special_tokens=False)
        elif isinstance(prompt, Mapping):
            raise TypeError(
                f"prompt {number} is one message; pass a list of conversations, such as [messages]"
            )
        elif isinstance(prompt, Iterable) and not isinstance(prompt, bytes):
            ids = prompt.tolist() if hasattr(prompt, "tolist") else list(prompt)
        else:
            raise TypeError(
                f"prompt {number} is {prompt!r}; expected a text or a list of token ids"
            )
        if not ids and self.manifest.bos_token_id is None:
            raise ValueError(f"prompt {number} is empty, and the model has no start token")
        checked = []
        for token in ids or [self.manifest.bos_token_id]:
            if not (
                isinstance(token, numbers.Integral) and 0 <= int(token) < self.manifest.vocab_size
            ):
                raise ValueError(
                    f"prompt {number} holds the token {token!r}; expected ids from 0 to "
                    f"{self.manifest.vocab_size - 1}"
                )
            checked.append(int(token))
        return checked


def _capacity_for(slots: int) -> int:
    """Rounded up by at most a quarter, so that a few CUDA graphs serve every length."""
    return slots + -slots % max(128, 1 << slots.bit_length() >> 3)


def _is_whole(value: object, least: int) -> bool:
    return isinstance(value, numbers.Integral) and int(value) >= least


def _tuned(path: Path, manifest: Manifest, options: ort.SessionOptions) -> bytes:
    """Weights that lie beside the file stay there."""
    model = files.load(path)
    decode_step.tune(model, manifest.max_positions)
    options.add_session_config_entry(
        "session.model_external_initializers_file_folder_path", str(path.parent.resolve())
    )
    return ir.to_proto(model).SerializeToString()


def _read_tokenizer(path: Path) -> Tokenizer:
    try:
        tokenizer = Tokenizer.from_file(str(path))
    except Exception as error:  # tokenizers raises nothing narrower
        raise ValueError(f"cannot read {path} ({error}); export the model again") from None
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return tokenizer
