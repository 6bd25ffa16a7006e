"""Two ranks each hold half of the keys, and merge their attention by its log-sum-exp.

python export_examples/split_keys.py

It runs on the CPU. On GPUs, call `split_attention` in a process group with the "nccl" backend.
"""

import tempfile
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

import te_softmax


class SumOverRanks(torch.autograd.Function):
    """Every rank goes on to compute the same loss from the sum, so each has its whole gradient."""

    @staticmethod
    def forward(ctx: Any, part: Tensor) -> Tensor:
        total = part.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total)
        return total

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad


def split_attention(q: Tensor, own_k: Tensor, own_v: Tensor, causal: bool) -> Tensor:
    """Both ranks have all the queries. Rank 0 has the first half of the keys."""
    # Rank 0's keys start where the queries do, and rank 1's end where they do.
    align = "top_left" if dist.get_rank() == 0 else "bottom_right"
    out, lse = te_softmax.attention(q, own_k, own_v, causal=causal, align=align, return_lse=True)
    largest = lse.detach().clone()
    dist.all_reduce(largest, dist.ReduceOp.MAX)
    weight = (lse - largest).exp()[..., None]  # 0 for a query that sees none of this rank's keys
    return (SumOverRanks.apply(weight * out) / SumOverRanks.apply(weight)).to(out.dtype)


def compare(rank: int, causal: bool) -> None:
    torch.manual_seed(0)
    q, k, v = (torch.randn(2, heads, 96, 32, requires_grad=True) for heads in (4, 2, 2))
    grad = torch.randn_like(q)
    whole = te_softmax.attention(q, k, v, causal=causal)
    wanted_q, wanted_k, wanted_v = torch.autograd.grad(whole, (q, k, v), grad)

    own_k, own_v = (t.detach().chunk(2, dim=2)[rank].requires_grad_() for t in (k, v))
    merged = split_attention(q, own_k, own_v, causal)
    grad_q, grad_k, grad_v = torch.autograd.grad(merged, (q, own_k, own_v), grad)
    dist.all_reduce(grad_q)  # each rank has the part that flows through its own keys

    torch.testing.assert_close(merged, whole)
    torch.testing.assert_close(grad_q, wanted_q)
    torch.testing.assert_close(grad_k, wanted_k.chunk(2, dim=2)[rank])
    torch.testing.assert_close(grad_v, wanted_v.chunk(2, dim=2)[rank])
    print(f"rank {rank}, causal={causal}: the result and gradients match one rank's", flush=True)


def run(rank: int, folder: str) -> None:
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=2)
    for causal in (False, True):
        compare(rank, causal)
    dist.destroy_process_group()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        torch.multiprocessing.start_processes(run, (scratch,), nprocs=2, start_method="fork")
