"""One decode step with 1000 cached tokens: its inputs, its right answer, and ours."""

import collections
import itertools
from typing import Any

import numpy as np
import torch
from torch import Tensor

import onnx_ops
from harness.checks import assert_close
from harness.timing import Call

CACHED, SPREAD = 1000, 20
BYTES_A_MICROSECOND = 3.0e6
# All the prompts run in one step, so that every later step is a token for each.
IN_STEP: dict[str, Any] = {"device": "cuda", "prompt_chunk": 32 * CACHED}


class Step:
    @torch.no_grad()
    def __init__(self, model: Any, size: int) -> None:
        self.tokens = torch.randint(model.config.vocab_size, (size, CACHED + 1), device="cuda")
        self.last = self.tokens[:, -1:].contiguous()
        cache = model.base_model(self.tokens[:, :-1], use_cache=True).past_key_values
        self.past = [t.contiguous() for layer in cache.layers for t in (layer.keys, layer.values)]
        # To read the weights and the cache once
        self.limit = sum(t.nbytes for t in (*model.parameters(), *self.past)) / BYTES_A_MICROSECOND
        self._wanted = model(self.last, past_key_values=cache).logits
        self.logits = torch.empty_like(self._wanted)  # for the peers to fill

    def check(self, name: str, logits: Tensor, units: int = 8) -> None:
        assert_close(name, logits.cpu().view_as(self._wanted), self._wanted.cpu(), units)

    def checked(self, peers: dict[str, Call]) -> dict[str, Call]:
        for name, call in peers.items():
            self.logits.zero_()
            torch.cuda.synchronize()
            call()
            self.check(name, self.logits)
        return peers

    def _our_logits(self, generator: onnx_ops.Generator) -> Tensor:
        """After the prompts, each row is made to go on with its own last token."""
        rows = []
        for *prompt, last in self.tokens.tolist():

            def force(new: list[int], logits: np.ndarray, last: int = last) -> np.ndarray:
                rows.extend([logits] if new else [])
                return np.arange(len(logits)) == last

            generator.generate([prompt], max_new_tokens=2, logits_processor=force)
        return torch.from_numpy(np.stack(rows))

    def ours(self, generator: onnx_ops.Generator, units: int = 8, **sampling: Any) -> Call:
        """Runs from 980 cached tokens to 1020, over and over. The median leaves out the prompts."""
        self.check("ours", self._our_logits(generator), units)
        prompts = self.tokens[:, : CACHED - SPREAD].tolist()
        stream = itertools.chain.from_iterable(
            generator.stream(prompts, max_new_tokens=2 * SPREAD + 2, **sampling)
            for _ in itertools.count()
        )
        return lambda: collections.deque(itertools.islice(stream, len(prompts)), maxlen=0)
