"""Runs the steps of a model whose attention cannot be paged, such as one that was inlined."""

import numpy as np
import onnxruntime as ort

from onnx_ops.artifact.manifest import Manifest
from onnx_ops.generation.batch import NO_GRAPH, Batch
from onnx_ops.generation.engine import Picks
from onnx_ops.generation.request import Request
from onnx_ops.generation.sampling import Logits
from onnx_ops.generation.scheduler import Step
from onnx_ops.runtime.devices import Device


class UnpagedRunner:
    """Each request has a batch of its own, and the host picks every token."""

    def __init__(self, session: ort.InferenceSession, manifest: Manifest, device: Device) -> None:
        self._model, self.survives_fork = (session, manifest, device), device.kind == "cpu"
        self.repeater = None
        self._batches: dict[Request, Batch] = {}
        self._logits: list[Logits] = []

    def start(self, step: Step) -> None:
        self._logits = []
        self._batches = {r: batch for r, batch in self._batches.items() if r.computed}
        for request, count in step:
            if request.computed == 0:
                self._batches[request] = Batch(*self._model, 1, request.longest - 1, NO_GRAPH)
                self._batches[request].reset(np.ones((1, len(request.tokens)), np.bool_))
            batch, tokens = (
                self._batches[request],
                request.tokens[request.computed : request.computed + count],
            )
            batch.extend(np.array([tokens], np.int64))
            self._logits.append(batch.logits()[0].copy())

    def finish(self) -> Picks:
        return [-1] * len(self._logits), {}

    def logits(self, row: int) -> Logits:
        return self._logits[row]

    def forget(self) -> None:
        self._batches.clear()
