"""Temperature, top-k, top-p and the seed."""

import numpy as np
import pytest

import onnx_ops
from onnx_ops import Generator
from onnx_ops.generation.sampling import Sampler
from support.generation import PROMPTS, token_ids


@pytest.mark.gpu
def test_both_devices_draw_the_same_tokens(exported):
    options = {"max_new_tokens": 12, "temperature": 2.0, "top_k": 50, "top_p": 0.9, "seed": 3}
    on_cpu, on_gpu = (Generator(exported, device=name) for name in ("cpu", "cuda"))
    before = onnx_ops.kernel_launches()["cuda_next_token"]
    assert on_gpu.generate(PROMPTS, **options) == on_cpu.generate(PROMPTS, **options)
    assert onnx_ops.kernel_launches()["cuda_next_token"] > before


def test_seed(exported, device):
    generator = Generator(exported, device=device)
    runs = [
        token_ids(generator.generate([[1], [1]], temperature=2.0, seed=seed)) for seed in (1, 1, 2)
    ]
    assert runs[0] == runs[1] != runs[2] and runs[0][0] != runs[0][1]


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p", "weights"),
    [
        (1.0, None, None, [1, 4, 2, 3]),
        (0.5, None, None, [1, 16, 4, 9]),
        (1.0, 2, None, [0, 4, 0, 3]),
        (1.0, None, 0.75, [0, 4, 2, 3]),
        (1.0, 3, 0.75, [0, 4, 0, 3]),
        (1.0, 99, 0.01, [0, 1, 0, 0]),
        (1e-320, None, None, [0, 1, 0, 0]),
    ],
)
def test_sampling_distribution(temperature, top_k, top_p, weights):
    sample, logits = Sampler(1, temperature, top_k, top_p, 0), np.log(np.float32([1, 4, 2, 3]))
    shares = np.bincount([sample(0, logits) for _ in range(4000)], minlength=4) / 4000
    np.testing.assert_allclose(shares, np.array(weights) / sum(weights), atol=0.03)
    assert list(shares > 0) == [weight > 0 for weight in weights]


def test_nan_logits_are_an_error():
    with pytest.raises(FloatingPointError, match="nan"):
        Sampler(1, 0.0, None, None, None)(0, np.float32([1, np.nan, 2]))
