"""DDP, FSDP2 and DTensor, in two processes on the CPU. Every rank makes the same whole tensors."""

import copy
import datetime
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.testing import assert_close

import te_softmax
from support import reference
from support.problems import EXTRAS, PagedAttention
from te_softmax import attention, cached_attention, packed_attention, softmax

WHOLE, BATCH, HEADS = Replicate(), Shard(0), Shard(1)


class Layer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.out = (torch.nn.Linear(32, 32) for _ in range(2))
        self.k, self.v = (torch.nn.Linear(32, 16) for _ in range(2))

    def forward(self, x):
        q, k, v = (f(x).unflatten(2, (-1, 8)).transpose(1, 2) for f in (self.q, self.k, self.v))
        return self.out(attention(q, k, v, causal=True).transpose(1, 2).flatten(2))


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def check_training(wrap, own_rows):
    single, x = Layer(), torch.randn(4, 9, 32)
    model = wrap(copy.deepcopy(single))
    single(x).square().mean().backward()
    model(x[own_rows]).square().mean().backward()
    for ours, wanted in zip(model.parameters(), single.parameters(), strict=True):
        assert_close(whole(ours.grad), wanted.grad)


def ddp(mesh):
    check_training(torch.nn.parallel.DistributedDataParallel, slice(mesh.get_rank(), None, 2))


def fsdp(mesh):
    check_training(partial(fully_shard, mesh=mesh), slice(mesh.get_rank(), None, 2))


def tensor_parallel(mesh):
    plan = {name: ColwiseParallel(use_local_output=False) for name in "qkv"}
    plan["out"] = RowwiseParallel()
    check_training(lambda model: parallelize_module(model, mesh, plan), slice(None))


def check_rule(mesh, function, inputs, placements, stays=True):
    """A placement of None leaves a plain tensor."""
    incoming = torch.randn_like(function(*inputs))
    wanted = reference.differentiated(function, inputs, incoming)
    inputs = [
        t if placement is None else distribute_tensor(t, mesh, [placement])
        for t, placement in zip(inputs, placements, strict=True)
    ]
    learned = [t.requires_grad_() for t in inputs if t.is_floating_point()]
    incoming = distribute_tensor(incoming, mesh, [placements[0] if stays else WHOLE])
    with CommDebugMode() as traffic:
        out = function(*inputs)
        gradients = torch.autograd.grad(out, learned, incoming)
    assert out.placements == incoming.placements
    gathers = [op for op in traffic.get_comm_counts() if "all_reduce" not in str(op)]
    assert bool(gathers) != stays
    if stays and WHOLE not in placements:
        assert traffic.get_total_counts() == 0
    assert_close([whole(t) for t in (out, *gradients)], list(wanted))


def operands(batch=2, heads=4, kv_heads=2):
    return [torch.randn(batch, 6, n, 8).transpose(1, 2) for n in (heads, kv_heads, kv_heads)]


def biased(q, k, v, mask, bias):
    return attention(q, k, v, mask, bias=bias, causal=True)


def attention_rules(mesh):
    mask, bias = torch.rand(2, 1, 1, 6) < 0.8, torch.randn(4, 6, 6)
    check_rule(mesh, biased, [*operands(), mask, bias], [HEADS] * 3 + [None, Shard(0)])
    check_rule(mesh, biased, [*operands(), mask, bias], [BATCH] * 3 + [None, WHOLE])
    check_rule(mesh, attention, operands(batch=3), [BATCH] * 3)
    check_rule(mesh, attention, operands(heads=3, kv_heads=3), [HEADS] * 3)
    check_rule(mesh, attention, operands(kv_heads=1), [HEADS, WHOLE, WHOLE])
    tokens = [*(t[0].transpose(0, 1) for t in operands()), torch.tensor([0, 2, 6])]
    check_rule(mesh, packed_attention, tokens, [HEADS] * 3 + [None])


def rules_for_sinks_slopes_and_lse(mesh):
    slopes = torch.rand(4)

    def weighted(function, *inputs):
        out, lse = function(*inputs[:-1], sinks=inputs[-1], alibi_slopes=slopes, return_lse=True)
        return out * lse.unsqueeze(-1)

    sinks, dense, packed = (
        torch.randn(4),
        partial(weighted, attention),
        partial(weighted, packed_attention),
    )
    check_rule(mesh, dense, [*operands(), sinks], [HEADS] * 3 + [Shard(0)])
    check_rule(mesh, dense, [*operands(), sinks], [BATCH] * 3 + [WHOLE])
    tokens = [*(t[0].transpose(0, 1) for t in operands()), torch.tensor([0, 2, 6])]
    check_rule(mesh, packed, [*tokens, sinks], [HEADS] * 3 + [None, Shard(0)])


def page_rules(mesh):
    problem = PagedAttention(4, 2, 8, sequences=((20, 3), (0, 2)), **EXTRAS)
    inputs, function = problem.inputs(torch.float32), problem.function(te_softmax)
    sharded = [distribute_tensor(t.clone(), mesh, [HEADS]) for t in inputs[:5]]
    results = function(*sharded, *inputs[5:])
    assert {t.placements for t in results} == {(HEADS,)}
    assert_close([whole(t) for t in results], list(function(*inputs)), equal_nan=True)


def other_placements_are_gathered(mesh):
    check_rule(mesh, partial(attention, causal=True), operands(), [Shard(2)] * 3, stays=False)
    check_rule(mesh, attention, operands(heads=6, kv_heads=3), [HEADS] * 3, stays=False)
    check_rule(mesh, softmax, [torch.randn(4, 6)], [Shard(1)], stays=False)
    check_rule(mesh, partial(softmax, causal=True), [torch.randn(4, 6)], [Shard(0)], stays=False)


def a_ranks_own_mask_is_refused(mesh):
    sharded = [distribute_tensor(t, mesh, [BATCH]) for t in operands(batch=4)]
    with pytest.raises(ValueError, match=r"does not broadcast to the scores, \[4, 4, 6, 6\]"):
        attention(*sharded, torch.ones(2, 1, 1, 6, dtype=torch.bool))


def one_head_each_keeps_the_layout(mesh):
    x = distribute_tensor(torch.randn(2, 5, 16), mesh, [Shard(2)]).view(2, 5, 2, 8).transpose(1, 2)
    wanted = attention(*[whole(x)] * 3).transpose(1, 2).flatten(2)
    assert_close(whole(attention(x, x, x).transpose(1, 2).view(2, 5, 16)), wanted)


def softmax_rules(mesh):
    scores, mask = torch.randn(2, 4, 6, 6), torch.rand(2, 1, 6, 6) < 0.8
    for placement in (BATCH, HEADS, Shard(2)):
        check_rule(mesh, softmax, [scores, mask], [placement, None])
    drop_in = te_softmax.ScaledMaskedSoftmax.apply
    check_rule(mesh, lambda x, mask: drop_in(x, mask, 0.5), [scores, mask], [HEADS, None])
    sunk = te_softmax.megatron.FusedScaleMaskSoftmax(False, False, "causal", True, None, True, 0.5)
    for placements in ([BATCH, None, WHOLE], [HEADS, None, Shard(0)]):
        check_rule(mesh, sunk.forward, [scores, mask, torch.randn(4)], placements)


def cache_rules(mesh):
    tensors, lengths = [*operands(), *torch.randn(2, 2, 2, 9, 8)], torch.tensor([1, 3])
    for placement in (BATCH, HEADS):
        sharded = [distribute_tensor(t.clone(), mesh, [placement]) for t in tensors]
        single = [t.clone() for t in tensors]
        results = [[cached_attention(*ts, lengths), *ts[3:]] for ts in (sharded, single)]
        assert_close([whole(t) for t in results[0]], results[1])
    with pytest.raises(ValueError, match="updated in place"):
        cached_attention(*sharded[:3], *single[3:], lengths)


def shards_drop_differently(mesh):
    zeros, eye = torch.zeros(1, 2, 16, 16), torch.eye(16).repeat(1, 2, 1, 1)
    for placement in (HEADS, WHOLE):
        q, v = (distribute_tensor(t, mesh, [placement]) for t in (zeros, eye))
        out = attention(q, q, v.requires_grad_(), dropout_p=0.5)
        assert_close(whole(torch.autograd.grad(out, v, v.detach())[0]), whole(out).mT)
        for result in (out, softmax(q, dropout_p=0.5)):
            own = result.to_local().detach()
            both = [torch.empty_like(own) for _ in range(2)]
            dist.all_gather(both, own)
            assert torch.equal(*both) == (placement == WHOLE)


def compiles(mesh):
    function = torch.compile(partial(attention, causal=True), fullgraph=True, backend="aot_eager")
    inputs = operands()
    sharded = [distribute_tensor(t, mesh, [HEADS]).requires_grad_() for t in inputs]
    out = function(*sharded)
    actual = out, *torch.autograd.grad(out.sum(), sharded)
    wanted = reference.differentiated(
        partial(attention, causal=True), inputs, torch.ones(2, 4, 6, 8)
    )
    assert_close([whole(t) for t in actual], list(wanted))


def run_rank(rank, store, checks):
    timeout = datetime.timedelta(seconds=120)
    dist.init_process_group("gloo", f"file://{store}", timeout, world_size=2, rank=rank)
    torch.set_num_threads(1)
    try:
        for check in checks:
            torch.manual_seed(0)
            check(init_device_mesh("cpu", (2,)))
        dist.barrier()
    finally:
        dist.destroy_process_group()


GROUPS = {
    "engines": [ddp, fsdp, tensor_parallel],
    "rules": [attention_rules, softmax_rules, cache_rules, other_placements_are_gathered],
    "layouts": [a_ranks_own_mask_is_refused, one_head_each_keeps_the_layout, page_rules],
    "dropout and compile": [shards_drop_differently, compiles, rules_for_sinks_slopes_and_lse],
}


@pytest.mark.parametrize("group", GROUPS)
def test_two_processes(group, tmp_path):
    torch.multiprocessing.spawn(run_rank, (tmp_path / "store", GROUPS[group]), nprocs=2)
