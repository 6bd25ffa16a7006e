"""`version` gives each mask type the meaning that it had in that release of Transformer Engine."""

import pytest
import torch

from support.drop_ins import dense_inputs, engine, fill_in_place, meaning
from te_softmax import FusedScaleMaskSoftmax, attention_mask_func

CAUSAL_TYPES = ("causal", "causal_bottom_right", "padding_causal", "padding_causal_bottom_right")
# For each of those, the keys that two queries see, and then a single one, if the mask hides key 1.
UP_TO_1_8 = ("1110 1111 1111", "1110 1111 1111", "1010 1011 1011", "1010 1011 1011")
FROM_1_11 = ("1000 1000 1000", "1010 1011 1011", "1011 1011 1011", "1011 1011 1011")
SEEN = {
    None: UP_TO_1_8,
    "1.2": UP_TO_1_8,
    "1.8": UP_TO_1_8,
    "1.9.0.post1": ("1000 1100 1111", "1110 1111 1111", "1000 1100 1111", "1110 1111 1111"),
    "1.10": ("1000 1000 1011", *FROM_1_11[1:]),
    "1.11.0": FROM_1_11,
    "2.0": FROM_1_11,
    "2.21.0+abc123": FROM_1_11,
}


@pytest.mark.parametrize("fusion", ["1", "0"])
@pytest.mark.parametrize("version", SEEN)
def test_each_release_has_its_own_meaning(version, fusion, monkeypatch):
    monkeypatch.setenv("NVTE_MASKED_SOFTMAX_FUSION", fusion)
    keywords = {"version": version} if version else {}
    module = FusedScaleMaskSoftmax(attention_mask_func, **keywords)
    hidden = torch.tensor([False, True, False, False]).view(1, 1, 1, 4)
    wanted = dict(zip(CAUSAL_TYPES, SEEN[version], strict=True))
    wanted |= {"no_mask": "1111 " * 3, "padding": "1011 " * 3, "arbitrary": "1011 " * 3}
    for mask_type, rows in wanted.items():
        seen = torch.tensor([[float(digit) for digit in row] for row in rows.split()])
        outs = [module(torch.zeros(1, 1, n, 4), hidden, mask_type)[0, 0] for n in (2, 1)]
        torch.testing.assert_close(torch.cat(outs), seen / seen.sum(1, keepdim=True), msg=mask_type)


def test_from_1_10_causal_reads_any_mask_as_boolean():
    x, hidden = dense_inputs()
    torch.testing.assert_close(
        engine("causal_bottom_right", fill_in_place, version="1.10")()(x, hidden * 0.5),
        meaning(True, causal=True)(x, hidden),
    )


@pytest.mark.parametrize("version", ["latest", "", "0.13", 1.10])
def test_bad_version(version):
    with pytest.raises((TypeError, ValueError), match=f"version is {version!r}; expected a"):
        FusedScaleMaskSoftmax(attention_mask_func, version=version)
