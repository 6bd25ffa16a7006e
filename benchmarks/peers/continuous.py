"""transformers' `generate_batch`, through its manager, which takes a length for each request."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers

from peers.genai import Serve


@contextlib.contextmanager
def serving(checkpoint: Path, running: int) -> Iterator[Serve]:
    """It chooses FlashAttention and CUDA graphs by itself, where it can."""
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(checkpoint, dtype=torch.float16)
    greedy = transformers.GenerationConfig(do_sample=False, eos_token_id=-1)
    batching = transformers.ContinuousBatchingConfig(
        max_requests_per_batch=running, max_batch_tokens=1024, num_blocks=8 * running
    )
    with model.cuda().continuous_batching_context_manager(
        greedy, continuous_batching_config=batching
    ) as manager:
        print(f"  transformers attends with {model.config._attn_implementation}")

        def serve(prompts: list[list[int]], limits: list[int]) -> list[list[int]]:
            pairs = zip(prompts, limits, strict=True)
            names = [manager.add_request(prompt, max_new_tokens=limit) for prompt, limit in pairs]
            results = [manager.get_result(timeout=600) for _ in names]
            tokens = {result.request_id: result.generated_tokens for result in results}
            return [tokens[name] for name in names]

        yield serve
