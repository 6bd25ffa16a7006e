"""A graph of ours replays what ONNX Runtime ran, in any thread."""

from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import onnx.parser
import pytest

import onnx_ops
from onnx_ops.runtime import cuda_driver
from onnx_ops.runtime.cuda_graph import capture
from onnx_ops.runtime.devices import Device
from onnx_ops.runtime.memory import CudaMemory

pytestmark = pytest.mark.gpu
# To join unequal parts, ONNX Runtime uploads their sizes from memory that the next run reuses.
MODEL = """<ir_version: 10, opset_import: ["": 18]>
join (float[2, n] x, float[2, 1] y) => (float[2, m] z) { z = Concat<axis = 1>(x, y, x) }"""


def test_replays_and_a_capture_that_fails():
    memory = CudaMemory(Device("cuda"))
    stream, host, block = memory.stream, memory.shared_block(256), memory.block(256)
    settings = {"user_compute_stream": str(stream.handle.value)}
    model = onnx.parser.parse_model(MODEL).SerializeToString()
    session = onnx_ops.session(model, device="cuda", provider_options=settings)
    numbers = host.bytes().view("f")
    copies = (block.address, host.address, 64), (host.address + 64, block.address + 64, 64)

    def bound(width):
        binding = session.io_binding()
        binding.bind_input("x", "cuda", 0, np.float32, [2, width], block.address)
        binding.bind_input("y", "cuda", 0, np.float32, [2, 1], block.address + 32)
        binding.bind_output("z", "cuda", 0, np.float32, [2, 2 * width + 1], block.address + 64)
        return binding

    session.run_with_iobinding(bound(3))
    waiting = SimpleNamespace(run_with_iobinding=lambda *_: stream.wait())
    with pytest.warns(UserWarning, match="could not be captured.*driver fails"):
        assert capture(stream, waiting, None, *copies) is None
    graph = capture(stream, session, bound(3), *copies)
    for width in (1, 2, 4):
        session.run_with_iobinding(bound(width))

    def replay(start):
        cuda_driver.select(0)
        numbers[:10] = start + np.arange(10)
        graph.launch()
        graph.wait()
        return (numbers[16:30] - start).tolist()

    with ThreadPoolExecutor(1) as pool:
        for result in (replay(0), *pool.map(replay, (5, 50))):
            assert result == [0, 1, 2, 8, 0, 1, 2, 3, 4, 5, 9, 3, 4, 5]
