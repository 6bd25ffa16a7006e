"""Runs a decoder without its attention, to learn its layers and see that it has no other memory.

Each attention call is answered with the token's own value. A token's results must then be the same
in a sequence as alone, or something else carries tokens to each other.
"""

import contextlib
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from traceback import FrameSummary

import torch
from torch import Tensor

from onnx_ops.artifact.manifest import Cache
from te_softmax._ops.interception import intercepted
from te_softmax._runtime.registry import Call
from te_softmax.exporting.sdpa import OurAttention
from te_softmax.folders import calls, heads
from te_softmax.folders.calls import RefusalError
from te_softmax.folders.weights import InFloat32

_TOKENS = 9


@dataclass(frozen=True)
class Survey:
    caches: list[Cache]  # one for each attention call, in order
    vocabulary: int
    head: int | None  # for `heads.LastToken`
    has_alibi: bool


@dataclass
class _Run:
    calls: list[Call]  # of each row's last token
    caches: list[Cache]
    logits: Tensor
    reads: list[FrameSummary]  # where Python read a value that depends on the tokens


# Gives what a call's mask and bias allow, or None if they hide nothing that matters.
MaskReader = Callable[[Call], Tensor | None]


def _refuse_call(cause: str) -> None:
    raise RefusalError(f"even in eval mode its attention has {cause}, which a folder cannot have")


@torch.no_grad()
def _run(
    model: torch.nn.Module,
    ids: Tensor,
    positions: Tensor,
    read_mask: MaskReader | None = None,
) -> _Run:
    seen, caches, origins = list[Call](), list[Cache](), calls.FromTokens(ids)

    def answer(call: Call) -> Tensor:
        if read_mask is not None:
            allowed = read_mask(call)
            if allowed is not None and any(origins.depends(call[n]) for n in ("mask", "bias")):
                raise RefusalError(
                    "its attention's mask depends on the tokens, and a cache can express only a "
                    "causal mask and a sliding window. Generator never pads, so needs no other"
                )
            caches.append(calls.cache_for(call, (ids.shape[0], ids.shape[1]), allowed))
        last = {name: call[name][:, :, -1].clone() for name in "qkv"}
        seen.append(call | last | {"mask": None, "bias": None})
        return call["v"].repeat_interleave(call["q"].shape[1] // call["v"].shape[1], 1)

    with origins, OurAttention(_refuse_call), intercepted(answer):
        return _Run(seen, caches, model(ids, positions), origins.reads)


def _agree(one: Tensor, other: Tensor) -> bool:
    largest = float(one.nan_to_num(0, 0, 0).abs().max())
    return one.shape == other.shape and torch.allclose(one, other, 0, 1e-3 * largest, True)


def _last_tokens_agree(one: _Run, other: _Run) -> bool:
    if len(one.calls) != len(other.calls) or not _agree(one.logits[:, -1], other.logits[:, -1]):
        return False
    pairs = zip(one.calls, other.calls, strict=True)
    return all(
        all(_agree(a[n], b[n]) for n in "qkv") and a["scale"] == b["scale"] for a, b in pairs
    )


def _require_tokens_alone(model: torch.nn.Module, ids: Tensor, run: _Run) -> None:
    last = torch.full((len(ids), 1), ids.shape[1] - 1)
    if _last_tokens_agree(run, _run(model, ids[:, -1:], last)):
        return
    positions = torch.arange(ids.shape[1]).expand_as(ids)
    others = torch.cat([ids[:, :-1].roll(1, 0), ids[:, -1:]], 1)
    if len(ids) > 1 and _last_tokens_agree(run, _run(model, others, positions)):
        raise RefusalError(
            "it counts its tokens' positions itself, so each step would start from 0 again. It "
            "must take them from position_ids"
        )
    raise RefusalError(
        "a token's result depends on other tokens, or on their number, outside the attention calls "
        "that te_softmax sees. That is so with a convolution, a state space or attention code of "
        "its own, and a KV cache does not hold their state"
    )


def _head(model: torch.nn.Module, ids: Tensor, positions: Tensor, logits: Tensor) -> int | None:
    with heads.LastToken(logits.shape[2]) as products:
        _run(model, ids, positions)
    # Code after the head may need the number of tokens.
    with contextlib.suppress(RuntimeError), heads.LastToken(logits.shape[2], products.seen):
        last = _run(model, ids, positions).logits
        if _agree(logits[:, -1:], last):
            return products.seen
    warnings.warn(
        "a prompt will compute the logits of all its tokens, since the model does not end in a "
        "linear layer on [batch, tokens, width]",
        stacklevel=1,
    )
    return None


def vocabulary_of(model: torch.nn.Module, max_positions: int) -> int:
    ids = torch.zeros(2, min(_TOKENS, max_positions), dtype=torch.int64)
    with InFloat32():
        run = _run(model, ids, torch.arange(ids.shape[1]).expand_as(ids))
    if run.logits.shape[:-1] != ids.shape:
        raise RefusalError(
            f"for input_ids of shape {list(ids.shape)} it gives {list(run.logits.shape)}; expected "
            "logits [batch, tokens, vocabulary]"
        )
    return run.logits.shape[2]


def require_any_token(model: torch.nn.Module, max_positions: int) -> None:
    """Random tokens would seldom meet a special one, such as padding or the last."""
    vocabulary = vocabulary_of(model, max_positions)
    ids = torch.full((2, 2), vocabulary - 1)
    try:
        with InFloat32():
            run = _run(model, ids, torch.arange(2).expand_as(ids))
    except IndexError as error:
        raise RefusalError(
            f"it gives {vocabulary} logits but does not take token {vocabulary - 1}, which a step "
            "could pick. Cut its logits to the tokens that it takes"
        ) from error
    if reads := [read for read in run.reads if not (read.line or "").startswith("assert ")]:
        raise RefusalError(
            f"it may branch on the values of its tokens, at line {reads[0].lineno} of "
            f"{reads[0].filename}, and an export keeps one case. Use torch.where"
        )


def survey(
    model: torch.nn.Module, max_positions: int, read_mask: MaskReader, *, at_full_length: bool
) -> Survey:
    """Only a run `at_full_length` shows the window in a mask, or a rule that starts late."""
    vocabulary, random = vocabulary_of(model, max_positions), torch.Generator().manual_seed(0)
    ids = torch.randint(vocabulary, (2, min(_TOKENS, max_positions)), generator=random)
    positions = torch.arange(ids.shape[1]).expand_as(ids)
    with InFloat32():
        run = _run(model, ids, positions, read_mask)
        if not run.calls:
            raise RefusalError(
                "it makes no attention call that te_softmax sees: it has no attention, or "
                "attention code of its own"
            )
        _require_tokens_alone(model, ids, run)
        head = _head(model, ids, positions, run.logits)
        if at_full_length:
            ids = torch.randint(vocabulary, (1, max_positions), generator=random)
            positions = torch.arange(max_positions)[None]
            try:
                with heads.LastToken(vocabulary, head):
                    run = _run(model, ids, positions, read_mask)
            except (IndexError, RuntimeError, AssertionError) as error:
                raise RefusalError(
                    f"it does not run on max_positions={max_positions} tokens ({error!r:.200})"
                ) from error
            _require_tokens_alone(model, ids, run)
    has_alibi = any(call["alibi_slopes"] is not None for call in run.calls)
    return Survey(run.caches, vocabulary, head, has_alibi)
