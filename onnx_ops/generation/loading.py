"""Opens an exported decoder: as its file is, or as an engine that runs it on pages."""

import gc
from dataclasses import dataclass
from pathlib import Path

import onnx_ir as ir
import onnxruntime as ort

from onnx_ops.artifact.manifest import MANIFEST_FILE, MODEL_FILE, Manifest
from onnx_ops.generation.pages import Pages, Pool
from onnx_ops.generation.runner import PagedRunner
from onnx_ops.graph import files
from onnx_ops.passes import decode_step, paging
from onnx_ops.runtime import cuda_driver, sessions
from onnx_ops.runtime.devices import Device
from onnx_ops.runtime.memory import CudaMemory, Memory

# Hopper copies 64 rows at a time. On the CPU, small pages cost nothing and are reused more often.
PAGE_SIZES = {"cpu": 16, "cuda": 64}
_FIRST_TOKENS, _FIRST_BYTES = 8192, 2**29  # a pool starts with the lesser


@dataclass(frozen=True)
class Loader:
    folder: Path
    manifest: Manifest
    device: Device
    fused: bool
    cuda_graph: bool
    options: ort.SessionOptions | None

    @property
    def _is_tuned(self) -> bool:
        return self.device.kind == "cuda" and self.fused

    def whole(self) -> ort.InferenceSession:
        """With the tensors that the file has."""
        model: Path | bytes = self.folder / MODEL_FILE
        if self._is_tuned:
            loaded = [self._load()]
            decode_step.tune(loaded[0], self.manifest.max_positions)
            model = _serialised(loaded)
        return self._open(model, {"enable_cuda_graph": str(int(self.cuda_graph))})

    def paged(self, cache_tokens: int | None, reuses: bool) -> tuple[PagedRunner, Pages]:
        """Raises NotPageableError if the graph is not as it was exported."""
        loaded, positions = [self._load()], self.manifest.max_positions
        if self._is_tuned:
            decode_step.fuse_layers(loaded[0], positions)
        windows = paging.page(loaded[0], positions, fused=self.fused)
        if self._is_tuned:
            decode_step.pick_next_token(loaded[0].graph, controlled=True)

        memory, settings = Memory(), {}
        if self.device.kind == "cuda":
            memory = on_gpu = CudaMemory(self.device)
            settings["user_compute_stream"] = str(on_gpu.stream.handle.value)
        session, size = self._open(_serialised(loaded), settings), PAGE_SIZES[self.device.kind]
        replays = self.cuda_graph and self.fused
        runner = PagedRunner(
            session, self.manifest, self.device, memory, windows, size, cuda_graph=replays
        )

        page_bytes = runner.page_bytes * 2 * self.manifest.layers
        limit = max(memory.spare_bytes() // page_bytes, 1)
        first = kept = max(min(_FIRST_TOKENS // size, _FIRST_BYTES // page_bytes), 1)
        if cache_tokens is not None:
            limit = kept = min(limit, -(-cache_tokens // size))
        pools = [
            Pool(window, limit, kept, first, runner.resizer(names))
            for window, names in windows.items()
        ]
        return runner, Pages(pools, size, reuses=reuses)

    def _load(self) -> ir.Model:
        model, manifest = files.load(self.folder / MODEL_FILE), self.manifest
        pasts = [value for value in model.graph.inputs if str(value.name).startswith("past.")]
        found = {v.name: (v.dtype, list(v.shape or ())[1::2]) for v in pasts}
        dtype = ir.DataType[manifest.dtype.removesuffix("32").upper()]
        cache = dtype, [manifest.kv_heads, manifest.head_size]
        vocabulary = (model.graph.outputs[0].shape or [None])[-1]
        has_other_vocabulary = isinstance(vocabulary, int) and vocabulary != manifest.vocab_size
        if found != dict.fromkeys(manifest.cache_names("past"), cache) or has_other_vocabulary:
            raise ValueError(
                f"{self.folder / MANIFEST_FILE} does not describe the {MODEL_FILE} beside it; "
                "export the model again"
            )
        return model

    def _open(self, model: Path | bytes, settings: dict[str, str]) -> ort.InferenceSession:
        if (options := self.options) is None:
            options = ort.SessionOptions()
            options.log_severity_level = 3  # it warns about shape arithmetic staying on the CPU
            options.enable_mem_pattern = False  # it would keep one for each shape of step
        if isinstance(model, bytes):  # weights that lie beside the file stay there
            _set(options, str(files.weights_folder(self.folder / MODEL_FILE)))
        with cuda_driver.TURN:
            session = sessions.open_session(
                model, self.device, fused=self.fused, options=options, provider_options=settings
            )
        session._model_bytes = None  # a second copy of the weights, kept only to change providers
        return session


def _set(options: ort.SessionOptions, folder: str) -> None:
    """Setting it twice logs a warning."""
    key = "session.model_external_initializers_file_folder_path"
    try:
        if options.get_session_config_entry(key) == folder:
            return
    except RuntimeError:
        pass
    options.add_session_config_entry(key, folder)


def _serialised(loaded: list[ir.Model]) -> bytes:
    """Takes the model out of the list, so that no third copy of the weights is held."""
    proto = ir.to_proto(loaded.pop())
    gc.collect()  # a graph is full of cycles
    return proto.SerializeToString()
