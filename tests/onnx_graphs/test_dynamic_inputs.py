"""An exported graph keeps no shape, length or branch of the inputs that it was traced with."""

import pytest
import torch

from support.cases import (
    CASES,
    T,
    causal,
    close,
    probe,
    step,
    values,
)
from support.paths import ORT_PATHS, export, open_session
from te_softmax import attention, packed_attention, softmax


@pytest.mark.parametrize("path", ORT_PATHS)
def test_frozen_shape(path, dynamo):
    def block(x, mask):
        return softmax(x @ x.transpose(2, 3), mask, causal=True) @ x + attention(
            x, x, x, mask, causal=True
        )

    def inputs(batch, length):
        return torch.randn(batch, 2, length, 8), torch.rand(batch, 1, 1, length) < 0.8

    dynamic = [{0: "batch", 2: "length"}, {0: "batch", 3: "length"}]
    run = path.prepare(block, inputs(2, 5), dynamo=dynamo, dynamic=dynamic, key="frozen shape")
    for shape in [(1, 1), (3, 7), (2, 33)]:
        given = inputs(*shape)
        torch.testing.assert_close(run(*given), block(*given))


@pytest.mark.parametrize("path", ORT_PATHS)
def test_frozen_packing(path, dynamo):
    def block(x, offsets):
        return packed_attention(x, x[:, :2], x[:, 2:], offsets, causal=True)

    def inputs(*offsets):
        return torch.randn(offsets[-1] + 1, 4, 8), T(offsets, dtype=torch.int32)

    dynamic = [{0: "tokens"}, {0: "offsets"}]
    run = path.prepare(block, inputs(0, 3), dynamo=dynamo, dynamic=dynamic, key="frozen packing")
    for offsets in [(0,), (0, 1), (0, 40, 40, 47)]:
        given = inputs(*offsets)
        torch.testing.assert_close(run(*given), block(*given))


@pytest.mark.parametrize("path", ORT_PATHS)
def test_frozen_branch(path, dynamo):
    dynamic = [{0: "batch", 2: "queries"}, {0: "batch", 2: "keys"}, {0: "batch", 2: "keys"}]
    run = path.prepare(causal, probe(1, 0, 2), dynamo=dynamo, dynamic=dynamic, key="frozen branch")
    inputs = [t.repeat(2, 1, 1, 1) for t in probe(3, 0, 2, 4, 6)]
    close(run(*inputs), values(1, 2, 3))


@pytest.mark.parametrize("path", ORT_PATHS)
def test_cache_through_export(path, dynamo):
    caches = [torch.zeros(1, 1, 4, 8) for _ in range(2)]
    run = path.prepare(step, [*probe(1, 0), *caches, T([0])], dynamo=dynamo, key="cached step")
    for length, (value, wanted) in enumerate([(1, 1), (3, 2)]):
        out, *caches = run(*probe(1, value), *caches, T([length]))
        close(out, wanted)


@pytest.mark.parametrize("path", ORT_PATHS)
def test_computed_scale(path, dynamo):
    def block(x):
        scale = x.size(-1) ** -0.5
        return softmax(x, scale=scale) + attention(x, x, x, scale=scale)

    x = torch.randn(2, 2, 5, 24)
    run = path.prepare(block, [x], dynamo=dynamo, dynamic=[{2: "length"}], key="computed scale")
    torch.testing.assert_close(run(x), block(x))


@pytest.mark.parametrize("kind", ["kernel", "standard", "fallback"])
def test_empty_past_as_a_null_pointer(kind, device, dynamo):
    function, inputs, wanted = CASES["empty past"]
    dynamic = [{2: "new"}] * 3 + [{2: "past"}]
    fused = kind != "standard"
    model = export(function, inputs, fused=fused, dynamo=dynamo, dynamic=dynamic, key="empty past")
    session = open_session(model, device, library=kind == "kernel")
    for past, answer in [(inputs[3], wanted), (values(0), values(1, 2))]:
        feed = {f"x{i}": t.numpy() for i, t in enumerate([*inputs[:3], past])}
        close(torch.from_numpy(session.run(None, feed)[0]), answer)
