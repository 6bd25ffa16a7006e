"""Bad arguments get an error that says what was given and what was expected."""

import math

import pytest
import torch

from te_softmax import (
    attention,
    cached_attention,
    packed_attention,
    packed_softmax,
    paged_attention,
    softmax,
)

Z, T = torch.zeros, torch.tensor
X, CACHE, LENGTH = Z(1, 2, 3, 8), Z(1, 2, 5, 8), Z(1, dtype=torch.int64)
TOKENS, OFFSETS = [Z(2, 3, 8)] * 3, torch.tensor([0, 1, 2])


def paged(**changed):
    """Two sequences that bring one token each, and share their first page."""
    tokens = Z(2, 2, 8)
    good = {
        **{"q": tokens, "k": tokens, "v": tokens},
        **{"k_pages": Z(4, 2, 16, 8), "v_pages": Z(4, 2, 16, 8)},
        **{"page_table": T([[0, 1], [0, 2]]), "lengths": T([16, 20]), "cu_seqlens": OFFSETS},
    }
    return paged_attention(**good | changed)


BAD_CALLS = [
    (lambda: softmax(X, Z(8)), TypeError, "mask is float32.*as bias"),
    (lambda: softmax(X, bias=Z(8) > 0), TypeError, "bias is bool"),
    (
        lambda: softmax(X, Z(2, 8) > 0),
        ValueError,
        r"\[2, 8\], which does not broadcast.*\[1, 2, 3, 8\]",
    ),
    (lambda: softmax(X, bias=Z(1, 1, 2, 3, 8)), ValueError, "does not broadcast"),
    (lambda: softmax(X.double()), TypeError, "float64; cast it"),
    (lambda: softmax(Z(())), ValueError, r"shape \[\]"),
    (lambda: softmax(Z([1] * 9)), ValueError, "9 axes; at most 8"),
    (lambda: softmax([1.0]), TypeError, "scores is a list"),
    (lambda: softmax(X, align="left"), ValueError, "'left'; expected 'bottom_right'"),
    (lambda: softmax(X, window=(-1, 0)), ValueError, "None for unbounded"),
    (lambda: softmax(X, window=4), ValueError, r"expected \(left, right\)"),
    (lambda: softmax(X, scale=math.nan), ValueError, "scale is nan"),
    (lambda: softmax(X, scale=Z(1, requires_grad=True)), TypeError, "one fixed number"),
    (lambda: softmax(X, dropout_p=1.5), ValueError, "dropout_p is 1.5"),
    (lambda: softmax(X.to("meta"), Z(8, device="meta")), TypeError, "mask is float32"),
    (lambda: attention(X[0], X, X), ValueError, r"q has shape \[2, 3, 8\]"),
    (lambda: attention(X, X.half(), X), TypeError, "k is float16; expected float32"),
    (lambda: attention(X, X[..., :4], X), ValueError, r"expected \[1, 2, 3, 8\]"),
    (lambda: attention(X, X, CACHE), ValueError, "v has shape"),
    (lambda: attention(Z(1, 3, 3, 8), X, X), ValueError, "3 heads.*multiple of k's 2"),
    (lambda: attention(*[Z(1, 1, 1, 513)] * 3), ValueError, "513; at most 512"),
    (lambda: attention(X, X, X, softcap=0), ValueError, "softcap is 0"),
    (lambda: attention(X, X, X, dropout_p=-0.1), ValueError, "dropout_p is -0.1"),
    (
        lambda: packed_attention(X, X, X, OFFSETS),
        ValueError,
        r"expected \[tokens, heads, head size\]",
    ),
    (lambda: packed_attention(*TOKENS, [0, 2]), TypeError, "cu_seqlens_q is a list"),
    (lambda: packed_attention(*TOKENS, OFFSETS.float()), TypeError, "cu_seqlens_q is float32"),
    (lambda: packed_attention(*TOKENS, OFFSETS[:0]), ValueError, "cu_seqlens_q is empty"),
    (lambda: packed_attention(*TOKENS, OFFSETS[None]), ValueError, r"expected \[batch \+ 1\]"),
    (lambda: packed_attention(*TOKENS, OFFSETS, OFFSETS[:2]), ValueError, "as many offsets"),
    (lambda: packed_attention(*TOKENS, OFFSETS[1:]), ValueError, r"\[0\] is 1.*not lengths"),
    (lambda: packed_attention(*TOKENS, OFFSETS[[0, 2, 1]]), ValueError, r"q\[2\] is 1.*never fall"),
    (lambda: packed_attention(*TOKENS, OFFSETS, 2 * OFFSETS), ValueError, r"k\[2\] is 4.*2 tokens"),
    (lambda: cached_attention(X, X, X, CACHE, CACHE, LENGTH), ValueError, "same memory"),
    (
        lambda: cached_attention(X, CACHE, CACHE, CACHE, CACHE + 0, LENGTH),
        ValueError,
        "only the new",
    ),
    (lambda: cached_attention(X, X, X, CACHE, X, LENGTH), ValueError, "v_cache has shape"),
    (lambda: cached_attention(X, X, X, CACHE, CACHE + 0, Z(1)), TypeError, "lengths is float32"),
    (
        lambda: cached_attention(X, X, X, CACHE, CACHE + 0, LENGTH.repeat(2)),
        ValueError,
        "one length per",
    ),
    (
        lambda: cached_attention(X, X, X, Z(8).expand(1, 2, 5, 8), CACHE, LENGTH),
        ValueError,
        "share memory",
    ),
    (lambda: attention(X, X, X, sinks=Z(3)), ValueError, r"sinks has shape \[3\]; expected \[2\]"),
    (lambda: attention(X, X, X, sinks=Z(2, 1)), ValueError, "one value per query head"),
    (lambda: attention(X, X, X, sinks=Z(2).long()), TypeError, "sinks is int64; cast it"),
    (lambda: packed_attention(*TOKENS, OFFSETS, alibi_slopes=Z(2)), ValueError, r"slopes.*\[3\]"),
    (lambda: paged(alibi_slopes=Z(2) > 0), TypeError, "alibi_slopes is bool"),
    (lambda: attention(X, X, X, invariant=True, dropout_p=0.1), ValueError, "0.1 with invariant"),
    (lambda: paged(q=X), ValueError, r"expected \[tokens, heads, head size\]"),
    (lambda: paged(q=Z(3, 2, 8)), ValueError, "k has 2 tokens and q has 3"),
    (lambda: paged(k_pages=Z(4, 16, 8)), ValueError, r"k_pages has shape \[4, 16, 8\]"),
    (lambda: paged(k_pages=Z(4, 16, 2, 8)), ValueError, r"k_pages has.*k's heads, page size"),
    (lambda: paged(v_pages=Z(5, 2, 16, 8)), ValueError, r"v_pages has.*\[4, 2, 16, 8\]"),
    (lambda: paged(v_pages=Z(4, 2, 16, 8).half()), TypeError, "v_pages is float16"),
    (lambda: paged(k_pages=Z(4, 2, 8, 8), v_pages=Z(4, 2, 8, 8)), ValueError, "page size is 8"),
    (lambda: paged(k_pages=Z(4, 2, 48, 8), v_pages=Z(4, 2, 48, 8)), ValueError, "48.*power of two"),
    (lambda: paged(k_pages=(pool := Z(4, 2, 16, 8)), v_pages=pool), ValueError, "same memory"),
    (lambda: paged(k_pages=Z(2, 16, 8).expand(4, -1, -1, -1)), ValueError, "share memory"),
    (lambda: paged(page_table=Z(2, 2)), TypeError, "page_table is float32"),
    (lambda: paged(page_table=T([0, 1])), ValueError, r"expected \[batch, pages of each"),
    (
        lambda: paged(page_table=T([[0, 1], [0, 4]])),
        ValueError,
        r"\[1, 1\] is 4.*below 4.*token 16",
    ),
    (lambda: paged(page_table=T([[0, 1], [0, 1]])), ValueError, "page 1 twice, from rows 0 and 1"),
    (lambda: paged(lengths=T([16])), ValueError, "one length per row of page_table"),
    (lambda: paged(lengths=T([16, 32])), ValueError, r"lengths\[1\] is 32.*capacity 32"),
    (lambda: paged(cu_seqlens=T([0, 2])), ValueError, r"expected \[3\], one offset more"),
    (lambda: paged(cu_seqlens=T([0, 1, 3])), ValueError, r"cu_seqlens\[2\] is 3.*2 tokens"),
    (lambda: attention(X, X, X, softcap=1e-50), ValueError, "softcap is 1e-50"),
    (lambda: softmax(X, window=("a", 1)), TypeError, "a side of window is 'a'"),
    (lambda: packed_softmax(Z(4), 2, 1), TypeError, "seqlens is 2"),
    (lambda: packed_softmax(Z(4), [2], 1.0), TypeError, "heads is 1.0"),
    (lambda: packed_softmax(Z(4), [2], 1, [0.0, 1.0]), TypeError, "key_bias is a list"),
    (lambda: packed_softmax(Z(2, 2), [2], 1), ValueError, "a flat tensor"),
    (lambda: packed_softmax(Z(4), [0, 2, 4], 1), ValueError, "lengths, not offsets"),
    (lambda: packed_softmax(Z(4), [-2], 1), ValueError, r"seqlens\[0\] is -2"),
    (lambda: packed_softmax(Z(4), [2], 0), ValueError, "heads is 0"),
    (lambda: packed_softmax(Z(4), [2], 1, Z(3)), ValueError, "key_bias has 3 elements"),
]


@pytest.mark.parametrize(("call", "error", "message"), BAD_CALLS)
def test_bad_call(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.gpu
def test_mixed_devices():
    with pytest.raises(ValueError, match="mask is on cpu; move it to cuda:0"):
        softmax(X.cuda(), Z(8) > 0)
