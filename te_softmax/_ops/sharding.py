"""DTensor sharding rules: each rank runs the kernel on its own batch entries or heads.

A rule works on local tensors, around the operator and its autograd. So the backward pass is always
sharded as the forward pass was, which dropout needs, and a mask may be a plain tensor.
"""

import math
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Size, Tensor

from onnx_ops.ops.schema import BROADCAST, Input, Operator
from te_softmax._ops.arguments import FULL, band_of
from te_softmax._runtime.registry import Call

_DIVISIBLE = ("batch", "heads")


class Operand(NamedTuple):
    tensor: Tensor
    axes: Sequence[int | None]  # its own axis for each leading axis of the result
    written: bool
    shares_heads: bool  # it may have fewer heads than the result


def is_sharded(tensor: Tensor) -> bool:
    """DTensor is slow to import, and whoever has one has imported it."""
    if type(tensor) is Tensor or "torch.distributed.tensor" not in sys.modules:
        return False
    from torch.distributed.tensor import DTensor

    return isinstance(tensor, DTensor)


def _operand(declared: Input, tensor: Tensor, result_axes: Sequence[str]) -> Operand:
    names, own = declared.axes.replace("key_heads", "heads").split(), []
    shares_heads = declared.name == "q" or "key_heads" in declared.axes
    for place, name in enumerate(result_axes):
        if declared.axes == BROADCAST:
            axis, may_broadcast = place + tensor.dim() - len(result_axes), True
        else:
            axis = names.index(name) if name in names and name in _DIVISIBLE else -1
            may_broadcast = shares_heads and name == "heads"  # a single head serves every rank
        is_whole = not 0 <= axis < tensor.dim() or (may_broadcast and tensor.shape[axis] == 1)
        own.append(None if is_whole else axis)
    is_divisible = declared.axes == BROADCAST or any(name in _DIVISIBLE for name in names)
    return Operand(tensor, own if is_divisible else (), declared.written, shares_heads)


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
            if own is None or tensor.shape[own] == whole:
                continue
            # Any other difference is an error, which the operator finds in the whole tensors.
            if not (shares_heads and axis == 1) or tensor.shape[own] % ranks or whole % ranks:
                return False
        return True

    return [axis if axis is not None and lines_up(axis) else None for axis in axes]


def run_locally(operator: Operator, call: Call, run: Callable[[Call, int], Any]) -> Any:
    """`run` takes the call on local tensors, and the number of this rank's shard."""
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

    first, result_axes = call[operator.inputs[0]], operator.tensors[0].axes.split()
    free_axes = [axis for axis, name in enumerate(result_axes) if name in _DIVISIBLE]
    if result_axes == [BROADCAST]:
        # A row stays together. A band needs each query's position, so then the queries do too.
        result_axes = ["heads" if axis == -3 else BROADCAST for axis in range(-first.dim(), 0)]
        free_axes = list(range(first.dim() - 1 - (band_of(call) != FULL)))
    given = [declared for declared in operator.tensors if call[declared.name] is not None]
    operands = {a.name: _operand(a, call[a.name], result_axes) for a in given}
    mesh, axes = first.device_mesh, _kept_axes(list(operands.values()), free_axes)

    def local(operand: Operand) -> Tensor:
        tensor: Any = operand.tensor
        own_axes = operand.axes
        if not own_axes and not is_sharded(tensor):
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
    result = run(call | {name: local(operand) for name, operand in operands.items()}, shard)

    def whole(out: Tensor) -> Tensor:
        """The same order of axes in memory, at the whole tensor's sizes."""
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

    return whole(result) if isinstance(result, Tensor) else tuple(map(whole, result))
