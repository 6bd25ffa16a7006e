"""One GPT-2 small fp16 decode step with 1000 cached tokens in ONNX Runtime, in microseconds.

The peer is the same model exported by `torch.onnx.export` at opset 23, where its attention becomes
ONNX's Attention operator. It is timed as exported, and with the mask that one token does not need
cut out. All its inputs and outputs stay on the GPU. Ours is the step that `Generator` runs, which
also uploads the token and downloads the logits.
"""

import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir
import torch
import transformers
from onnx_ir.passes.common import RemoveUnusedNodesPass

import onnx_ops
import te_softmax
from harness import Call, Report, bound_run, wall_us

CACHED = 1000


class PeerStep(torch.nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, input_ids: torch.Tensor, *past: torch.Tensor) -> tuple[torch.Tensor, ...]:
        cache = transformers.DynamicCache(list(zip(past[::2], past[1::2], strict=True)))
        logits = self.model(input_ids, cache, use_cache=True).logits
        return logits, *(t for layer in cache.layers for t in (layer.keys, layer.values))


def export_peer(model: Any, path: Path) -> None:
    """Batch and cache length are dynamic, as generation needs; the single new token is fixed."""
    config = model.config
    shape = (2, config.n_head, 7, config.n_embd // config.n_head)
    past = [torch.zeros(shape, dtype=model.dtype) for _ in range(2 * config.n_layer)]
    torch.onnx.export(
        PeerStep(model).eval(),
        (torch.zeros(2, 1, dtype=torch.int64), *past),
        path,
        opset_version=23,
        verbose=False,
        dynamic_shapes=({0: "batch"}, tuple({0: "batch", 2: "past"} for _ in past)),
    )


def without_masks(path: Path) -> Path:
    model = onnx.load(path, load_external_data=False)
    nodes = [node for node in model.graph.node if node.op_type == "Attention"]
    assert nodes
    for node in nodes:
        del node.input[3:]
    bare = onnx_ir.from_proto(model)
    RemoveUnusedNodesPass()(bare)
    onnx.save(onnx_ir.to_proto(bare), path.with_stem("unmasked"))
    return path.with_stem("unmasked")


def peer_step(model: Any, path: Path, tokens: torch.Tensor) -> tuple[Call, torch.Tensor]:
    """A run of the last token, and where its logits go."""
    session = onnx_ops.session(path, device="cuda", fused=False)
    with torch.no_grad():
        cache = model.transformer(tokens[:, :-1], use_cache=True).past_key_values
    past = [t.contiguous() for layer in cache.layers for t in (layer.keys, layer.values)]
    logits = past[0].new_empty(len(tokens), 1, model.config.vocab_size)
    present = [t.new_empty(*t.shape[:2], CACHED + 1, t.shape[3]) for t in past]
    inputs = zip(
        (arg.name for arg in session.get_inputs()),
        [tokens[:, -1:].contiguous(), *past],
        strict=True,
    )
    outputs = zip((arg.name for arg in session.get_outputs()), [logits, *present], strict=True)
    return bound_run(session, dict(inputs), dict(outputs)), logits


def our_step(folder: Path, tokens: torch.Tensor, cuda_graph: bool) -> Call:
    batch = onnx_ops.Generator(folder, device="cuda", cuda_graph=cuda_graph).new_batch(
        len(tokens), 1024
    )
    batch.start(tokens[:, :-1].tolist())
    last = tokens[:, -1].tolist()

    def step() -> object:
        batch.filled = CACHED
        return batch.step(last)

    return step


def main() -> None:
    report = Report(__doc__, torch.cuda.get_device_name())
    torch.manual_seed(0)
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config()).half().eval()
    with tempfile.TemporaryDirectory() as scratch:
        folder = te_softmax.export_pretrained(model, Path(scratch, "ours"), dtype=torch.float16)
        peer = Path(scratch, "peer.onnx")
        export_peer(model, peer)
        peers = {"opset-23": peer, "opset-23-unmasked": without_masks(peer)}
        model.cuda()
        for batch in (1, 32):
            tokens = torch.randint(model.config.vocab_size, (batch, CACHED + 1), device="cuda")
            calls = {
                "ours": our_step(folder, tokens, True),
                "ours-no-graph": our_step(folder, tokens, False),
            }
            for name, path in peers.items():
                calls[name], logits = peer_step(model, path, tokens)
                calls[name]()
                np.testing.assert_allclose(
                    np.asarray(calls["ours"]()), logits[:, 0].cpu(), atol=0.02
                )
            times = wall_us(calls, repeats=200)
            report.add(f"batch {batch}", times)
            for name in peers:
                print(f"  speed over {name}: {times[name] / times['ours']:.2f}")


if __name__ == "__main__":
    main()
