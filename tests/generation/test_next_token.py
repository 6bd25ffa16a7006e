"""The GPU picks the token that the host's sampler would."""

import numpy as np
import pytest
from onnx import TensorProto, helper

from onnx_ops.generation.sampling import Sampler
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


@pytest.mark.parametrize("vocabulary", [1, 5, 50257])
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
def test_same_tokens_as_the_host(settings, vocabulary, pick):
    logits = 4 * np.random.default_rng(0).standard_normal((32, vocabulary), np.float32)
    logits[::2, 1::3] = -np.inf
    host, device = (Sampler(32, *settings, seed=1) for _ in range(2))
    assert pick(logits, device.draws()) == [host(i, row) for i, row in enumerate(logits)]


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
