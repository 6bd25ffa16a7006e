"""Every text model type of transformers gives eager's result with our attention, or is refused."""

import functools
import tomllib
import warnings
from pathlib import Path

import pytest
import torch
import transformers
from packaging.version import Version

import onnx_ops
import te_softmax
from support import model_types

PADDINGS = (None, "right", "left")
LISTED = Path(__file__).with_name("model_types.toml")
REACH_OUR_KERNELS = {
    name
    for version, names in tomllib.loads(LISTED.read_text()).items()
    if Version(transformers.__version__) >= Version(version)
    for name in names.split()
}
# Eager attention sees later tokens here, so transformers' SDPA is the reference. RecurrentGemma's
# padding attends to everything and feeds its convolution; Moshi, in 5.17, makes no mask unasked.
EAGER_IS_WRONG = {("recurrent_gemma", "left"), ("moshi", None)}
# These need other inputs than text, or another package, or resist being made small.
_MAY_NOT_RUN = """blt bros cohere_compass_text dots3_note dots3_note_text encoder-decoder gemma3n
    gemma4_assistant gemma4_unified_assistant layoutlmv2 lxmert musicgen musicgen_melody qwen4_exp
    qwen4_exp_text vibevoice_asr voxtral_realtime"""
MAY_NOT_RUN = set(_MAY_NOT_RUN.split())


def reference(model_type):
    config = model_types.configuration(model_type)
    model_types.check_size(config)
    build, wanted = functools.cache(functools.partial(model_types.build, config)), []
    for padding in PADDINGS:
        model = build("sdpa" if (model_type, padding) in EAGER_IS_WRONG else "eager")
        wanted.append(model_types.outputs(model, padding))
        assert wanted[-1].isfinite().all()
    return config, wanted


@pytest.mark.parametrize("model_type", sorted(model_types.LOADERS))
def test_equals_eager_or_is_refused(model_type, recwarn):
    te_softmax.register_transformers()
    warnings.simplefilter("always", UserWarning)
    try:
        config, wanted = reference(model_type)
    except Exception as error:
        if model_type in MAY_NOT_RUN - REACH_OUR_KERNELS:
            pytest.skip(f"does not run in eager: {error!r:.100}")
        error.add_note("Give this type a small configuration in model_types.py")
        raise
    before = onnx_ops.kernel_launches()
    model = model_types.build(config, "te_softmax")
    try:
        actual = [model_types.outputs(model, padding) for padding in PADDINGS]
    except NotImplementedError as refusal:
        assert model_type not in REACH_OUR_KERNELS
        assert str(refusal).split()[0] in {type(layer).__name__ for layer in model.modules()}
        return
    for ours, right in zip(actual, wanted, strict=True):
        torch.testing.assert_close(ours, right, rtol=0, atol=1e-4 * float(right.abs().max()))
    said = [str(w.message) for w in recwarn if "kernels are not in use" in str(w.message)]
    if onnx_ops.kernel_launches() == before:
        assert model_type not in REACH_OUR_KERNELS
        assert len(said) == 1
        assert type(model).__name__ in said[0]
    else:
        assert len(said) <= 1
        assert all("other attention layers use them" in text for text in said)


def test_the_sweep_is_wide():
    assert len(REACH_OUR_KERNELS & model_types.LOADERS.keys()) >= 170
    assert len(MAY_NOT_RUN) < 0.08 * len(model_types.LOADERS)
