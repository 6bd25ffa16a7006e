"""CUDA attention with more work than the GPU holds at once, and from many streams and threads."""

import ctypes
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch

import te_softmax
from onnx_ops.runtime import native
from support import reference
from support.problems import PADDING, Attention, PackedAttention

pytestmark = pytest.mark.gpu

LARGE = {
    "short": Attention(40, 12, 12, 100, 128, 64),
    "causal": Attention(5, 12, 4, 1100, 1100, 128, causal=True),
    "seven heads a group": Attention(6, 14, 2, 700, 700, 64, causal=True),
    "window": Attention(3, 16, 16, 1500, 1600, 64, window=(200, 30)),
    "padded": Attention(12, 16, 8, 390, 390, 64, mask=(12, 1, 1, 390), padding=PADDING),
    "biased": Attention(12, 16, 8, 300, 300, 128, bias=(16, 300, 300)),
    "size 256": Attention(8, 8, 4, 900, 900, 256, causal=True),
    "ragged": PackedAttention(
        12, 12, 64, sequences=[n * 97 % 513 for n in range(30)], tail=300, causal=True
    ),
}


def normal(*shape):
    return torch.randn(shape, dtype=torch.float16, device="cuda")


@pytest.mark.parametrize("name", LARGE)
def test_many_items_for_each_multiprocessor(name, dtype):
    ours, plain = (LARGE[name].function(module) for module in (te_softmax, reference))
    inputs = [t.cuda() for t in LARGE[name].inputs(dtype)]
    incoming = torch.randn_like(ours(*inputs))
    reference.assert_trains_accurately(ours, plain, inputs, incoming)
    first, *later = (reference.differentiated(ours, inputs, incoming)[:4] for _ in range(4))
    assert all(all(map(torch.equal, first, results)) for results in later)


@pytest.mark.parametrize("shape", [(1, 4, 200, 64), (3, 1, 200, 64), (3, 4, 1, 64)])
def test_expanded_keys(shape):
    q, k, v = normal(3, 4, 150, 64), *(normal(*shape).expand(3, 4, 200, 64) for _ in "kv")
    results = [
        reference.differentiated(te_softmax.attention, inputs, q)
        for inputs in ((q, k, v), (q, k.contiguous(), v.contiguous()))
    ]
    assert all(map(torch.equal, *results))


def replay(graph, out, inputs_kept_alive):
    graph.replay()
    return out.clone()


@pytest.mark.parametrize("queries", [1, 3000], ids=["decode", "prefill"])
@pytest.mark.parametrize("captured", [False, True])
def test_streams_and_graphs_keep_their_own_counters(queries, captured):
    """Each new thread has launched nothing before."""
    k, v = (normal(1, 2, 9000, 64) for _ in "kv")
    calls = [
        partial(te_softmax.attention, normal(1, 32, queries, 64), k, v, causal=True)
        for _ in range(4)
    ]
    wanted = [call() for call in calls]
    if captured:
        for i, call in enumerate(calls):
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                out = call()
            calls[i] = partial(replay, graph, out, call.args)
    torch.cuda.synchronize()

    def run(call, right):
        with torch.cuda.stream(torch.cuda.Stream()):
            return all(torch.equal(out, right) for out in [call() for _ in range(50)])

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(run, calls, wanted))


def test_a_new_thread_gets_a_context_only_on_the_gpu_that_it_uses():
    """It is on GPU 0 by default. Going back there from another would create a context."""
    last = torch.cuda.device_count() - 1

    def context_after_a_call():
        native.cuda_device(last)
        context = ctypes.c_void_p(1)
        assert ctypes.CDLL("libcuda.so.1").cuCtxGetCurrent(ctypes.byref(context)) == 0
        return context.value

    with ThreadPoolExecutor(1) as pool:
        # On GPU 0 it must stay, or cuBLAS warns after our backward pass that there is none.
        assert (pool.submit(context_after_a_call).result() is None) == (last > 0)
