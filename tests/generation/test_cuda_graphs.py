"""A graph of ours replays what ONNX Runtime ran, in any thread."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx.parser
import onnxruntime as ort
import pytest

import onnx_ops
from onnx_ops.runtime import cuda_driver
from onnx_ops.runtime.devices import Device
from onnx_ops.runtime.memory import CudaMemory

pytestmark = pytest.mark.gpu
# To join unequal parts, ONNX Runtime uploads their sizes from memory that it frees after the run.
MODEL = """<ir_version: 10, opset_import: ["": 18]>
join (float[2, 3] x, float[2, 1] y) => (float[2, 7] z) { z = Concat<axis = 1>(x, y, x) }"""


def test_replays_and_a_capture_that_fails():
    memory = CudaMemory(Device("cuda"))
    stream, block = memory.stream, memory.shared_block(256)
    settings = {"user_compute_stream": str(stream.handle.value)}
    model = onnx.parser.parse_model(MODEL).SerializeToString()
    session = onnx_ops.session(model, device="cuda", provider_options=settings)
    binding, options, numbers = session.io_binding(), ort.RunOptions(), block.bytes().view("f")
    options.add_run_config_entry("disable_synchronize_execution_providers", "1")
    binding.bind_input("x", "cuda", 0, np.float32, [2, 3], block.address)
    binding.bind_input("y", "cuda", 0, np.float32, [2, 1], block.address + 32)
    binding.bind_output("z", "cuda", 0, np.float32, [2, 7], block.address + 64)
    session.run_with_iobinding(binding, options)
    stream.wait()
    with pytest.raises(RuntimeError, match="driver fails"):
        cuda_driver.Graph(stream, stream.wait)
    graph = cuda_driver.Graph(stream, lambda: session.run_with_iobinding(binding, options))

    def replay(start):
        cuda_driver.select(0)
        numbers[:10] = start + np.arange(10)
        graph.launch()
        stream.wait()
        return (numbers[16:30] - start).tolist()

    with ThreadPoolExecutor(1) as pool:
        for result in (replay(0), *pool.map(replay, (5, 50))):
            assert result == [0, 1, 2, 8, 0, 1, 2, 3, 4, 5, 9, 3, 4, 5]
