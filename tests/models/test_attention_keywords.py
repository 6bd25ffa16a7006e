"""Each keyword that transformers can pass our attention is applied, harmless or refused."""

import contextvars

import pytest
import torch

from support import reference
from te_softmax.huggingface import attention

TOKENS, SINKS = 7, torch.tensor([-0.5, 2.0])
FUNCTIONS = pytest.mark.parametrize("function", ["attend", "attend_cached", "attend_packed"])


class Layer(torch.nn.Module):
    layer_idx, is_causal = 0, True


@pytest.fixture
def qkv():
    return torch.randn(3, 1, 2, TOKENS, 8).unbind()


def call(function, qkv, **keywords):
    def run():
        caches = [torch.zeros_like(t) for t in qkv[1:]]
        attention.CACHES.set(attention.Caches(caches, torch.zeros(1, dtype=torch.int64)))
        attention.OFFSETS.set((torch.tensor([0, TOKENS]),) * 2)
        return getattr(attention, function)(Layer(), *qkv, None, **keywords)[0]

    return contextvars.copy_context().run(run).reshape(1, TOKENS, 2, 8).transpose(1, 2)


def assert_means(out, qkv, mask=None, **options):
    wanted = reference.attention(*(t.double() for t in qkv), mask, **{"causal": True} | options)
    torch.testing.assert_close(out, wanted.float())


@FUNCTIONS
@pytest.mark.parametrize(
    ("keywords", "meaning"),
    [
        ({"scaling": 0.9}, {"scale": 0.9}),
        ({"softcap": 0.5}, {"softcap": 0.5}),
        ({"sliding_window": 3}, {"window": (2, 0)}),
        ({"sinks": SINKS}, {"sinks": SINKS.double()}),
        ({"s_aux": SINKS}, {"sinks": SINKS.double()}),
        ({"sinks": None, "use_cache": True, "position_ids": torch.arange(TOKENS)}, {}),
        ({"dropout": 0.0, "is_causal": True, "output_attentions": False}, {}),
    ],
)
def test_applied_or_harmless(function, keywords, meaning, qkv):
    assert_means(call(function, qkv, **keywords), qkv, **meaning)


@FUNCTIONS
@pytest.mark.parametrize("name", ["block_indices", "something_new"])
def test_refused_by_name(function, name, qkv):
    with pytest.raises(NotImplementedError, match=f"Layer passes its attention .* '{name}'"):
        call(function, qkv, **{name: torch.zeros(2)})


@pytest.mark.parametrize(
    ("function", "name", "value"),
    [
        ("attend_cached", "dropout", 0.1),
        ("attend_cached", "is_causal", False),
        *[
            (function, name, torch.zeros(1))
            for function in ("attend_cached", "attend_packed")
            for name in ("position_bias", "indices", "cu_seq_lens_q")
        ],
    ],
)
def test_refused_where_it_cannot_be_applied(function, name, value, qkv):
    with pytest.raises(NotImplementedError, match=f"'{name}'"):
        call(function, qkv, **{name: value})


@pytest.mark.parametrize("function", ["attend", "attend_packed"])
def test_looking_ahead_and_dropout(function, qkv):
    out = call(function, qkv, is_causal=False, sliding_window=3)
    assert_means(out, qkv, causal=False, window=(2, 2))
    assert not torch.allclose(call(function, qkv, dropout=0.5), call(function, qkv), atol=0.1)


def test_indices_select_keys(qkv):
    indices = torch.tensor([[[0, query, -1] for query in range(TOKENS)]], dtype=torch.int32)
    selected = torch.eye(TOKENS, dtype=torch.bool) | (torch.arange(TOKENS) == 0)
    assert_means(call("attend", qkv, indices=indices), qkv, selected)


@FUNCTIONS
def test_asking_for_the_weights_is_warned_of(function, qkv):
    with pytest.warns(UserWarning, match="output_attentions is set"):
        assert_means(call(function, qkv, output_attentions=True), qkv)


def test_a_sink_for_each_query(qkv):
    sinks = torch.randn(1, 2, TOKENS, 1)
    scores = (qkv[0] @ qkv[1].mT) / 8**0.5 + torch.full((TOKENS, TOKENS), -torch.inf).triu(1)
    wanted = torch.cat([scores, sinks], -1).softmax(-1)[..., :-1] @ qkv[2]
    torch.testing.assert_close(call("attend", qkv, sinks=sinks), wanted)


@pytest.mark.parametrize("bias", [None, torch.zeros(1)])
def test_offsets_of_keys_that_differ_from_the_queries(bias, qkv):
    offsets = {"cu_seq_lens_q": torch.tensor([0, 3, 7]), "cu_seq_lens_k": torch.tensor([0, 1, 5])}
    qkv = qkv[0], qkv[1][:, :, :5], qkv[2][:, :, :5]
    same = (torch.arange(TOKENS)[:, None] < 3) == (torch.arange(5) < 1)
    out = call("attend", qkv, is_causal=False, position_bias=bias, **offsets)
    assert_means(out, qkv, same, causal=False)
