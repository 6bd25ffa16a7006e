"""The GPU picks the token that the host's sampler would."""

import numpy as np
import onnx.parser
import pytest
from onnx import TensorProto, helper

from onnx_ops.generation.sampling import (
    Sampler,
    Sampling,
    in_order,
    log_probabilities,
    token_counts,
)
from support.paths import open_session

pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module")
def pick():
    declare = helper.make_tensor_value_info
    graph = helper.make_graph(
        [helper.make_node("NextToken", ["logits", "draws"], ["token"], domain="te_softmax")],
        "pick",
        [declare("logits", TensorProto.FLOAT, None), declare("draws", TensorProto.DOUBLE, None)],
        [declare("token", TensorProto.INT64, None)],
    )
    opsets = [helper.make_opsetid("", 18), helper.make_opsetid("te_softmax", 1)]
    model = helper.make_model(graph, ir_version=10, opset_imports=opsets)
    session = open_session(model.SerializeToString(), "cuda", library=True)
    return lambda logits, draws: session.run(None, {"logits": logits, "draws": draws})[0].tolist()


@pytest.mark.parametrize(
    ("batch", "vocabulary"), [(32, 1), (32, 5), (32, 50257), (8, 50257), (5, 128256)]
)
@pytest.mark.parametrize(
    "settings",
    [
        (0.0, None, None),
        (1.0, None, None),
        (0.7, 40, None),
        (1.5, None, 0.9),
        (0.8, 3, 0.6),
        (1e-320, None, None),
        (1e30, 4, None),
    ],
)
def test_same_tokens_as_the_host(settings, batch, vocabulary, pick):
    logits = 4 * np.random.default_rng(0).standard_normal((batch, vocabulary), np.float32)
    logits[::2, 1::3] = -np.inf
    host, device = (Sampler(batch, *settings, seed=1) for _ in range(2))
    assert pick(logits, device.draws()) == [host(i, row) for i, row in enumerate(logits)]


@pytest.mark.parametrize("batch", [1, 20, 70])
def test_the_first_of_equal_logits_wherever_it_lies(batch, pick):
    draws = Sampler(batch, 0.0, None, None, 0).draws()
    for first in (0, 16031, 16032, 70000, 128254):
        logits = np.zeros((batch, 128256), np.float32)
        logits[:, [first, 128255]] = 1
        logits[1:2, 100000] = np.nan
        assert pick(logits, draws) == [-1 if row == 1 else first for row in range(batch)]


@pytest.mark.parametrize("temperature", [0.0, 1.0])
def test_logits_that_are_not_finite(temperature, pick):
    logits = np.float32([[1, np.nan], [np.inf, 0], [-np.inf, -np.inf], [-np.inf, 0]])
    assert pick(logits, Sampler(4, temperature, None, None, 0).draws()) == [-1, -1, -1, 1]


def test_greedy_takes_the_first_of_equals(pick):
    logits = np.zeros((1, 5000), np.float32)
    logits[0, [1500, 1501, 4000]] = 1
    assert pick(logits, np.zeros((1, 4))) == [1500]


def test_bad_draws(pick):
    with pytest.raises(Exception, match="draws has shape"):
        pick(np.zeros((2, 3), np.float32), np.zeros((1, 4)))


@pytest.fixture(scope="module")
def pick_with_controls():
    model = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["": 18, "te_softmax": 1]>
    pick (float[b, v] logits, double[b, 4] draws, double[b, c] controls, int32[r, w] counts)
      => (int64[b] token, float[b, n, 2] logprobs) {
      token, logprobs = te_softmax.ControlledNextToken(logits, draws, controls, counts)
    }""")
    session = open_session(model.SerializeToString(), "cuda", library=True)
    names = [argument.name for argument in session.get_inputs()]
    return lambda *arrays: session.run(None, dict(zip(names, arrays, strict=True)))


@pytest.mark.parametrize("vocabulary", [1, 5, 50257])
def test_each_row_has_its_own_controls(vocabulary, pick_with_controls):
    random = np.random.default_rng(0)
    samplings = [
        Sampling(temperature, top_k, top_p, min_p, *penalties)
        for temperature, top_k, top_p in ((0, None, None), (1.3, None, None), (2, 30, 0.9))
        for min_p in (None, 0.2, 1)
        for penalties in ((1, 0, 0), (1.7, 0, 0), (0.8, 1.5, -0.4))
    ]
    size = len(samplings)
    logits = 4 * random.standard_normal((size, vocabulary), np.float32)
    logits[::2, 1::3] = -np.inf
    likely = np.argsort(-logits)[:, :8]
    counts = np.stack([token_counts(random.choice(row, 9), 4, vocabulary) for row in likely])
    uniforms, likeliest = random.random(size), random.choice([0, 3, 20], size)
    draws = np.float64([s.draw(u) for s, u in zip(samplings, uniforms, strict=True)])
    controls = [
        (s.min_p or 0, *s.penalties, size - n, 1 + likeliest[n]) for n, s in enumerate(samplings)
    ]
    tokens, pairs = pick_with_controls(logits, draws, np.float64(controls), counts[::-1].copy())
    for n, sampling in enumerate(samplings):
        assert tokens[n] == sampling.pick(sampling.penalised(logits[n], counts[n]), uniforms[n])
        ours = in_order(pairs[n, : 1 + min(likeliest[n], vocabulary)].tolist())
        assert ours == pytest.approx(
            log_probabilities(logits[n], tokens[n], likeliest[n]), abs=1e-5
        )


def test_bad_controls_touch_nothing(pick_with_controls):
    logits, draws, counts = np.float32([[1, 3, 2]]), np.zeros((1, 4)), np.int32([[0, 9, 0]])
    for wild in (-1, 2, 1e300, np.nan):
        controls = np.float64([[wild, 5, 5, 5, wild, wild]])
        assert pick_with_controls(logits, draws, controls, counts)[0].tolist() == [1]
    with pytest.raises(Exception, match="counts has shape"):
        pick_with_controls(logits, draws, controls, counts[:, :2].copy())
    with pytest.raises(Exception, match="controls has shape"):
        pick_with_controls(logits, draws, draws, counts)
