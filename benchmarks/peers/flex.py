"""FlexAttention, compiled for one shape, with its block mask made beforehand."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from harness.timing import Forward

# Whether a query sees a key: of the sequence, the head, the query and the key.
Rule = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]

# Its defaults, and two choices from its autotuner's lists. The autotuner itself would be misled
# by the workers that share the GPU while it compiles, so all three are timed with ours instead.
TILES: dict[str, Any] = {
    "flex": {},
    "flex-64": {
        **dict.fromkeys(["fwd_BLOCK_M", "fwd_BLOCK_N"], 64),
        **dict.fromkeys(["bwd_BLOCK_M1", "bwd_BLOCK_N1", "bwd_BLOCK_M2", "bwd_BLOCK_N2"], 64),
        "num_stages": 3,
        "num_warps": 4,
    },
    "flex-128": {"fwd_BLOCK_M": 128, "fwd_BLOCK_N": 128, "fwd_num_stages": 2, "fwd_num_warps": 8},
}


@functools.cache
def compiled() -> Callable[..., Any]:
    torch.compiler.config.recompile_limit = 256  # one process may see every shape
    return torch.compile(flex_attention, fullgraph=True, dynamic=False)


def calls(q: Tensor, k: Tensor, v: Tensor, rule: Rule) -> dict[str, Forward]:
    blocks = create_block_mask(rule, len(q), None, q.shape[2], k.shape[2], q.device)
    attend = functools.partial(
        compiled(), q, k, v, block_mask=blocks, enable_gqa=q.shape[1] != k.shape[1]
    )
    return {name: functools.partial(attend, kernel_options=t) for name, t in TILES.items()}
