"""On CUDA, a generator's logits are as near to float64 as eager PyTorch's in the same type."""

import copy

import numpy as np
import onnxruntime as ort
import pytest
import torch

import onnx_ops
import te_softmax
from support import reference
from support.families import DECODERS, family
from support.models import tiny, tiny_gpt2

pytestmark = pytest.mark.gpu
PROMPT, STEPS = 70, 12
LONGER = {"max_position_embeddings": 200, "eos_token_id": None}
WIDE = {"hidden_size": 128, "intermediate_size": 192, "initializer_range": 0.05} | LONGER
OTHERS = {
    "gpt2": lambda: tiny_gpt2(initializer_range=0.1),
    "llama": lambda: tiny("LlamaForCausalLM", tie_word_embeddings=True, **WIDE),
    "qwen2": lambda: tiny("Qwen2ForCausalLM", vocab_size=272, **WIDE),
}


def logits_along(generator, ids):
    """After the prompt, and after each of the other ids."""
    seen = []

    def force(new, logits):
        seen.append(logits.copy())
        return np.arange(len(logits)) == ids[(PROMPT + len(new)) % len(ids)]

    generator.generate(
        [ids[:PROMPT]], max_new_tokens=STEPS + 1, logits_processor=force, repetition_penalty=1
    )
    return torch.from_numpy(np.stack(seen))


@torch.no_grad()
@pytest.mark.parametrize("name", [*DECODERS, *OTHERS])
def test_every_family(name, dtype, tmp_path):
    model = (OTHERS[name]() if name in OTHERS else family(name)).to(dtype)
    ids = torch.randint(10, 100, (PROMPT + STEPS,))
    truth, plain = (
        copy.deepcopy(model).to("cuda", kind)(ids[None].cuda()).logits[0, PROMPT - 1 :].cpu()
        for kind in (torch.float64, dtype)
    )
    generator = onnx_ops.Generator(te_softmax.export_pretrained(model, tmp_path, dtype=dtype))
    assert generator.provider == "CUDAExecutionProvider"
    reference.assert_accurate(logits_along(generator, ids.tolist()), plain.float(), truth)


@pytest.mark.parametrize("cache_dtype", [None, "int8"])
@pytest.mark.parametrize("weights", ["int8", "int4"])
@pytest.mark.parametrize("name", OTHERS)
def test_quantised_models_mean_what_their_files_do(name, weights, cache_dtype, tmp_path):
    settings = {"dtype": "float16", "weights": weights, "cache_dtype": cache_dtype}
    folder = te_softmax.export_pretrained(OTHERS[name](), tmp_path, **settings)
    ids, generator = torch.randint(10, 100, (PROMPT + STEPS,)).tolist(), onnx_ops.Generator(folder)
    assert generator.provider == "CUDAExecutionProvider" and generator.unfused == {}
    options = ort.SessionOptions()  # its quantised kernels would round their inputs too
    options.add_session_config_entry("session.disable_quant_qdq", "1")
    standard = onnx_ops.Generator(folder, device="cpu", fused=False, options=options)
    wanted = logits_along(standard, ids)
    assert (logits_along(generator, ids) - wanted).norm() < 0.01 * wanted.norm()
