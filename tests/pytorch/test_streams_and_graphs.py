"""CUDA calls run on the user's stream, never wait for the device, and can be captured."""

import onnxruntime as ort
import pytest
import torch
from torch.profiler import ProfilerActivity, profile

import te_softmax
from support.paths import as_tuple, bind, export, open_session
from support.problems import FEW_PROBLEMS, PROBLEMS, function_and_inputs
from support.reference import assert_same_results


@pytest.mark.gpu
@pytest.mark.parametrize(
    "name", [*FEW_PROBLEMS, "attention-rare-types", "attention-extras", "attention-decode-extras"]
)
def test_cuda_graph_without_synchronising(name, dtype):
    function, inputs = function_and_inputs(name, "cuda", dtype)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = as_tuple(function(*inputs))[0]
    for _ in range(2):
        inputs[0].normal_()
        if PROBLEMS[name].operator == "cached_attention":
            inputs[5] //= 2
        graph.replay()
        assert_same_results(out, as_tuple(function(*inputs))[0])


@pytest.mark.gpu
@pytest.mark.parametrize("on_host", [False, True])
def test_packed_batch_is_one_launch(on_host):
    lengths = torch.tensor([700, 3, 90], device="cpu" if on_host else "cuda")
    x = torch.randn(2 * int((lengths**2).sum()), device="cuda")
    with profile(activities=[ProfilerActivity.CUDA]) as trace:
        te_softmax.packed_softmax(x, lengths, 2)
        torch.cuda.synchronize()
    assert sum(e.device_type == torch.autograd.DeviceType.CUDA for e in trace.events()) == 1


@pytest.mark.gpu
@pytest.mark.parametrize("count", [5, 2000])
def test_host_lengths_give_the_same_bits(count):
    lengths = torch.randint(12, (count,))
    x = torch.randn(3 * int((lengths**2).sum()), device="cuda")
    assert_same_results(
        te_softmax.packed_softmax(x, lengths, 3), te_softmax.packed_softmax(x, lengths.cuda(), 3)
    )


def between_matmuls(x, weight):
    y = (x @ weight).view(1, 8, 2048, 256)
    y = te_softmax.softmax(y) + te_softmax.attention(y[:, :, :1], y, y)
    return y.view(2048, 2048) @ weight


@pytest.mark.gpu
@pytest.mark.parametrize("in_ort", [False, True])
def test_users_stream(in_ort):
    xs = torch.randn(200, 2048, 2048, device="cuda", dtype=torch.float16)
    weight = torch.randn(2048, 2048, device="cuda", dtype=torch.float16) / 45
    stream = torch.cuda.Stream()
    if in_ort:
        model = export(between_matmuls, [xs[0], weight], fused=True)
        session = open_session(
            model, "cuda", library=True, user_compute_stream=str(stream.cuda_stream)
        )
        unsynchronised = ort.RunOptions()
        unsynchronised.add_run_config_entry("disable_synchronize_execution_providers", "1")

    def run_all(after_each):
        outputs = torch.zeros_like(xs)
        pairs = list(zip(xs, outputs, strict=True))
        bindings = [in_ort and bind(session, [x, weight], [out]) for x, out in pairs]
        torch.cuda.synchronize()
        for (x, out), binding in zip(pairs, bindings, strict=True):
            if in_ort:
                session.run_with_iobinding(binding, unsynchronised)
            else:
                out.copy_(between_matmuls(x, weight))
            after_each()
        torch.cuda.synchronize()
        return outputs

    wanted = run_all(torch.cuda.synchronize)
    with torch.cuda.stream(stream):
        assert torch.equal(run_all(lambda: None), wanted)
    torch.testing.assert_close(wanted[-1], between_matmuls(xs[-1], weight), atol=2e-2, rtol=2e-2)
