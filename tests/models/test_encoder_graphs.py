"""On CUDA the host finds an encoder's real tokens, and short batches replay CUDA graphs."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx_ir as ir
import pytest
import torch

import onnx_ops
import te_softmax
from onnx_ops.embedding import runner
from onnx_ops.passes import host_part, tuning
from support.families import ENCODERS, family
from support.models import byte_tokenizer, tiny
from support.paths import open_session

MASK = np.array([[1, 1, 1, 1, 1], [1, 1, 0, 0, 0], [1, 0, 0, 0, 0]])
MODELS = {
    "bert": lambda: tiny("BertModel"),
    "classifier": lambda: tiny("BertForSequenceClassification", num_labels=3),
    "roberta": lambda: tiny("RobertaModel"),
    "mpnet": lambda: tiny("MPNetModel"),
    "llama": lambda: tiny("LlamaModel", head_dim=16),
}


@pytest.mark.parametrize("name", [*MODELS, *ENCODERS])
def test_the_two_parts_mean_what_the_whole_does(name, tmp_path):
    source = MODELS[name]() if name in MODELS else family(name)
    model = ir.load(path := te_softmax.export_pretrained(source, tmp_path) / "model.onnx")
    tuning.tune(model, 64)
    parts = [
        open_session(ir.to_proto(part).SerializeToString(), "cpu", library=False)
        for part in (host_part.split(model), model)
    ]
    assert not {node.op_type for node in model.graph} & {"NonZero", "CumSum"}

    def run(sessions, **changes):
        known = {"input_ids": np.arange(15).reshape(3, 5) + 5, "attention_mask": MASK}
        known |= {"token_type_ids": 0 * MASK, **changes}
        for session in sessions:
            results = session.run(None, {x.name: known[x.name] for x in session.get_inputs()})
            known |= {x.name: y for x, y in zip(session.get_outputs(), results, strict=True)}
        return results

    wanted = run([onnx_ops.session(path, device="cpu")])
    for least, count in ((0, 8), (15, 15)):
        for actual, right in zip(run(parts, least_tokens=np.array(least)), wanted, strict=True):
            np.testing.assert_allclose(actual, right, atol=1e-4)
        assert (count,) in [x.shape for x in run(parts[:1], least_tokens=np.array(least))]
    with pytest.raises(Exception, match="input_ids must be from 0"):
        run(parts[:1], least_tokens=np.array(0), input_ids=-MASK)


def encoders(name, folder, **settings):
    te_softmax.export_pretrained(MODELS[name](), folder, tokenizer=byte_tokenizer())
    pair = [onnx_ops.Encoder(folder, device=device, **settings) for device in ("cuda", "cpu")]
    return [encoder.logits if name == "classifier" else encoder.embed for encoder in pair]


def random_texts(rows, longest):
    lengths = torch.randint(1, longest, (rows,)).tolist()
    return ["".join(map(chr, torch.randint(97, 123, (n,)).tolist())) for n in lengths]


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:.*does not say how it pools", "error:a step ran slowly")
@pytest.mark.parametrize("name", MODELS)
def test_replays_give_each_batchs_own_results(name, tmp_path, monkeypatch):
    monkeypatch.setattr(runner, "_MOST_GRAPHS", 3)
    ours, on_the_cpu = encoders(name, tmp_path)
    sizes = [(1, 8), (3, 8), (1, 20)] * 4 + [(40, 60)] + [(1, 8), (5, 40)] * 6
    for texts in (random_texts(*size) for size in sizes):
        np.testing.assert_allclose(ours(texts), on_the_cpu(texts), atol=1e-4)
    launches = [(ours(["ab", "c"]), onnx_ops.kernel_launches())[1] for _ in range(3)]
    assert launches[0] != launches[1] == launches[2]


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:.*does not say how it pools")
@pytest.mark.parametrize("cuda_graph", [True, False])
def test_threads_share_an_encoder(cuda_graph, tmp_path):
    ours, on_the_cpu = encoders("bert", tmp_path, cuda_graph=cuda_graph)
    calls = [random_texts(1 + n % 3 * (n % 50), 24) for n in range(200)]
    with ThreadPoolExecutor(6) as pool:
        for texts, found in zip(calls, pool.map(ours, calls), strict=True):
            np.testing.assert_allclose(found, on_the_cpu(texts), atol=1e-4)
