"""DTensor sharding rules: each rank runs the kernel on its own batch entries or heads.

A rule works on local tensors, around the operator and its autograd. So the backward pass is always
sharded as the forward pass was, which dropout needs, and a mask may be a plain tensor.
"""

import math
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Size, Tensor

Run = Callable[..., Tensor]  # takes the local tensors, and `shard`, which numbers this rank's part


class Operand(NamedTuple):
    tensor: Tensor | None
    axes: Sequence[int | None] = ()  # its own axis for each leading axis of the result
    written: bool = False
    shares_heads: bool = False  # it may have fewer heads than the result


def is_sharded(tensor: Tensor) -> bool:
    """DTensor is slow to import, and whoever has one has imported it."""
    if type(tensor) is Tensor or "torch.distributed.tensor" not in sys.modules:
        return False
    from torch.distributed.tensor import DTensor

    return isinstance(tensor, DTensor)


def _broadcast(tensor: Tensor | None, rank: int) -> Operand:
    """An operand whose axes line up with the result's from the right."""
    if tensor is None:
        return Operand(None)
    own = range(tensor.dim() - rank, tensor.dim())
    return Operand(tensor, [a if a >= 0 and tensor.shape[a] != 1 else None for a in own])


def softmax(run: Run, banded: bool, *tensors: Any) -> Tensor:
    """A band needs each query's position, so then the queries stay together too."""
    scores, mask, bias, seqlens = tensors
    operands = [_broadcast(t, scores.dim()) for t in (scores, mask, bias)]
    return _run_locally(run, [*operands, Operand(seqlens)], range(scores.dim() - 1 - banded))


def attention(run: Run, *tensors: Any) -> Tensor:
    q, k, v, mask, bias, *offsets = tensors
    packed = offsets[0] is not None
    operands = [*(_by_heads(t) for t in (q, k, v)), _broadcast(mask, 4), _broadcast(bias, 4)]
    return _run_locally(run, [*operands, *map(Operand, offsets)], [1] if packed else [0, 1])


def cached_attention(run: Run, *tensors: Any) -> Tensor:
    q, k, v, k_cache, v_cache, lengths, mask, bias = tensors
    operands = [_by_heads(t) for t in (q, k, v)]
    operands += [_by_heads(t)._replace(written=True) for t in (k_cache, v_cache)]
    operands += [Operand(lengths, [0, None]), _broadcast(mask, 4), _broadcast(bias, 4)]
    return _run_locally(run, operands, [0, 1])


def _by_heads(tensor: Tensor) -> Operand:
    """A single key head serves every rank."""
    return Operand(
        tensor, [0, 1 if tensor.dim() > 1 and tensor.shape[1] != 1 else None], shares_heads=True
    )


def _kept_axes(operands: Sequence[Operand], free_axes: Sequence[int]) -> list[int | None]:
    """For each mesh dimension, the axis along which the first operand can stay sharded."""
    from torch.distributed.tensor import Shard

    first: Any = operands[0].tensor
    axes = [p.dim if type(p) is Shard and p.dim in free_axes else None for p in first.placements]

    def lines_up(axis: int) -> bool:
        ranks = math.prod([first.device_mesh.size(dim) for dim, a in enumerate(axes) if a == axis])
        if operands[0].axes[axis] is None:
            return False
        whole = first.shape[axis]
        for tensor, own_axes, _, shares_heads in operands:
            own = own_axes[axis] if own_axes else None
            if tensor is None or own is None or tensor.shape[own] == whole:
                continue
            # Any other difference is an error, which the operator finds in the whole tensors.
            if not (shares_heads and axis == 1) or tensor.shape[own] % ranks or whole % ranks:
                return False
        return True

    return [axis if axis is not None and lines_up(axis) else None for axis in axes]


def _run_locally(run: Run, operands: Sequence[Operand], free_axes: Sequence[int]) -> Tensor:
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

    first: Any = operands[0].tensor
    mesh, axes = first.device_mesh, _kept_axes(operands, free_axes)

    def local(operand: Operand) -> Tensor | None:
        tensor: Any = operand.tensor
        own_axes = operand.axes
        if tensor is None or (not own_axes and not is_sharded(tensor)):
            return tensor
        own = [None if axis is None or not own_axes else own_axes[axis] for axis in axes]
        placements = tuple(Replicate() if axis is None else Shard(axis) for axis in own)
        if operand.written and not (is_sharded(tensor) and tuple(tensor.placements) == placements):
            raise ValueError(
                f"a cache is updated in place, so it must be a DTensor placed as {placements}"
            )
        if not is_sharded(tensor):
            tensor = DTensor.from_local(tensor, mesh, [Replicate()] * mesh.ndim, run_check=False)
        # Ranks that share an operand each hold a part of its gradient.
        of_gradient = [
            Partial() if axis is not None and placement.is_replicate() else placement
            for axis, placement in zip(axes, placements, strict=True)
        ]
        return tensor.redistribute(mesh, placements).to_local(grad_placements=of_gradient)

    shard = 0
    for dim, axis in enumerate(axes):
        shard = shard if axis is None else shard * mesh.size(dim) + mesh.get_local_rank(dim)
    out = run(*(local(operand) for operand in operands), shard=shard)

    # The same order of axes in memory, at the whole tensor's sizes.
    shape = [first.shape[a] if a in axes else size for a, size in enumerate(out.shape)]
    like = first if 1 in out.shape[1:3] else out  # the stride of a single head says nothing
    tokens_first = out.dim() == 4 and like.stride(1) < like.stride(2)
    strides, step = [0] * out.dim(), 1
    for axis in (3, 1, 2, 0) if tokens_first else reversed(range(out.dim())):
        strides[axis], step = step, step * shape[axis]
    placements = [Replicate() if axis is None else Shard(axis) for axis in axes]
    return DTensor.from_local(
        out, mesh, placements, run_check=False, shape=Size(shape), stride=tuple(strides)
    )
