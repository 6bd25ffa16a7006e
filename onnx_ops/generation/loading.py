"""Opens an exported decoder: as its file is, or as an engine that runs it on pages."""

from dataclasses import dataclass, field

import onnx_ir as ir
import onnxruntime as ort

from onnx_ops.artifact.manifest import MANIFEST_FILE, MODEL_FILE, Manifest
from onnx_ops.generation.batch import element_type
from onnx_ops.generation.pages import Pages, Pool
from onnx_ops.generation.runner import PagedRunner
from onnx_ops.graph.in_place import ModelFile
from onnx_ops.passes import decode_step, paging, tuning
from onnx_ops.passes.joining import join_rotations
from onnx_ops.runtime import cuda_driver, sessions
from onnx_ops.runtime.devices import Device
from onnx_ops.runtime.memory import CudaMemory, Memory

# Hopper copies 64 rows at a time. On the CPU, small pages cost nothing and are reused more often.
PAGE_SIZES = {"cpu": 16, "cuda": 64}
_FIRST_TOKENS, _FIRST_BYTES = 8192, 2**29  # a pool starts with the lesser


@dataclass(frozen=True)
class Loader:
    file: ModelFile
    manifest: Manifest
    device: Device
    fused: bool
    cuda_graph: bool
    invariant: bool
    options: ort.SessionOptions | None
    unfused: dict[str, int] = field(default_factory=dict)  # filled in by a load

    @property
    def _is_tuned(self) -> bool:
        return self.device.kind == "cuda" and self.fused

    def whole(self) -> ort.InferenceSession:
        """With the tensors that the file has."""
        model = self._load()
        if self._is_tuned:
            join_rotations(model.graph)
            decode_step.pick_next_token(model.graph)
        return self._open(model, {"enable_cuda_graph": str(int(self.cuda_graph))})

    def paged(self, cache_tokens: int | None, reuses: bool) -> tuple[PagedRunner, Pages]:
        """Raises NotPageableError if the graph is not as it was exported."""
        model, positions = self._load(), self.manifest.max_positions
        windows = paging.page(
            model, positions, fused=self.fused, in_8_bits=bool(self.manifest.cache_dtype)
        )
        if self._is_tuned:
            join_rotations(model.graph)
            decode_step.pick_next_token(model.graph, controlled=True)

        memory, settings = Memory(), {}
        if self.device.kind == "cuda":
            memory = on_gpu = CudaMemory(self.device)
            if self._is_tuned:
                settings["user_compute_stream"] = str(on_gpu.stream.handle.value)
        session, size = self._open(model, settings), PAGE_SIZES[self.device.kind]
        replays = self.cuda_graph and self.fused
        runner = PagedRunner(
            session, self.manifest, self.device, memory, windows, size, cuda_graph=replays
        )

        page_bytes = sum(runner.page_bytes.values())
        limit = max(memory.spare_bytes() // page_bytes, 1)
        first = kept = max(min(_FIRST_TOKENS // size, _FIRST_BYTES // page_bytes), 1)
        if cache_tokens is not None:
            limit = kept = min(limit, -(-cache_tokens // size))
        pools = [
            Pool(window, limit, kept, first, runner.resizer(names))
            for window, names in windows.items()
        ]
        return runner, Pages(pools, size, reuses=reuses, shift_of=self.manifest.position_shift)

    def _load(self) -> ir.Model:
        model, manifest = self.file.load(), self.manifest
        pasts = [value for value in model.graph.inputs if str(value.name).startswith("past.")]
        found = {v.name: (v.dtype, list(v.shape or ())[1::2]) for v in pasts}
        dtype = element_type(manifest)
        shapes = manifest.cache_shapes("past")
        self._require_match(found == {name: (dtype, [*shape]) for name, shape in shapes.items()})
        if self._is_tuned:
            decode_step.fuse_layers(model, manifest.position_count)
            self.unfused.update(tuning.unfused(model))
        if self.invariant:
            tuning.make_invariant(model)
        return model

    def _require_match(self, is_match: bool) -> None:
        if not is_match:
            raise ValueError(
                f"{self.file.path.with_name(MANIFEST_FILE)} does not describe the {MODEL_FILE} "
                "beside it; export the model again"
            )

    def _open(self, model: ir.Model, settings: dict[str, str]) -> ort.InferenceSession:
        with cuda_driver.TURN:
            session = sessions.open_model(
                model,
                self.file.path,
                self.device,
                fused=self.fused,
                options=self.options or sessions.usual_options(),
                provider_options=settings,
            )
        vocabulary = session.get_outputs()[0].shape[-1]
        self._require_match(
            not isinstance(vocabulary, int) or vocabulary == self.manifest.vocab_size
        )
        return session
