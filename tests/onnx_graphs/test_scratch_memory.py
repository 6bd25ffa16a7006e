"""The GPU scratch memory that a session keeps for our nodes."""

import pytest
import torch

import te_softmax
from support.paths import export, open_session


@pytest.mark.gpu
def test_layers_share_it():
    """On Hopper each of these takes 38 MB, and all of them together would pass the limit."""

    def layers(x):
        for _ in range(24):
            x = te_softmax.attention(x, x, x, causal=True)
        return x

    x = torch.randn(4, 8, 1024, 64, device="cuda")
    model = export(layers, [x], fused=True)
    session = open_session(model, "cuda", library=True, gpu_mem_limit=str(500 * 2**20))
    for _ in range(3):
        (out,) = session.run(None, {"x0": x.cpu().numpy()})
        assert torch.equal(torch.from_numpy(out), layers(x).cpu())
