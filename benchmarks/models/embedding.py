"""From texts to vectors in fp16 through `Encoder`, in microseconds.

`torch.compile` replays a CUDA graph. It starts from ids on the GPU, and leaves each token's state
there. sentence-transformers runs with its default batches of 32, and with larger ones.
"""

import functools
import tempfile
import warnings
from pathlib import Path

import numpy as np
import torch
from sentence_transformers import SentenceTransformer

import onnx_ops
import te_softmax
from harness.checks import assert_close
from harness.report import Report
from harness.timing import wall_us
from models import zoo
from models.encoder import MAKERS, bert
from te_softmax.folders.passages import PASSAGES

MINI_LM, TEXTS = "sentence-transformers/all-MiniLM-L6-v2", 4000


@torch.no_grad()
def short_query(folder: Path) -> dict[str, float]:
    model, ids = bert().half().cuda(), torch.randint(1000, (1, 32), device="cuda")
    with warnings.catch_warnings(action="ignore"):  # that it takes a mean, which is checked
        encoder = onnx_ops.Encoder(folder, device="cuda")
    ours = functools.partial(encoder.embed, [" ".join(map(str, ids[0].tolist()))])
    forward = torch.compile(model, mode="reduce-overhead", fullgraph=True, dynamic=False)

    def compiled() -> torch.Tensor:
        states = forward(ids).last_hidden_state
        torch.cuda.synchronize()
        return states

    wanted = model(ids).last_hidden_state.mean(1)
    for _ in range(4):  # by the last call each replays its graph
        assert_close("ours", torch.from_numpy(ours()).cuda(), wanted, units=8)
        assert_close("torch.compile", compiled().mean(1), wanted, units=8)
    return wall_us({"ours": ours, "torch-compile": compiled}, repeats=500)


def many_texts(folder: Path) -> dict[str, float]:
    """Each is from 5 to 100 words of English."""
    words = " ".join(sentence for passage in PASSAGES for sentence in passage).split() * 2
    starts, lengths = (
        np.random.default_rng(0).integers((0, 5), (len(words) // 2, 101), (TEXTS, 2)).T
    )
    texts = [" ".join(words[start : start + n]) for start, n in zip(starts, lengths, strict=True)]
    theirs = SentenceTransformer(MINI_LM, device="cuda").half()
    calls = {
        "ours": functools.partial(onnx_ops.Encoder(folder, device="cuda").embed, texts),
        "sentence-transformers": functools.partial(theirs.encode, texts),
        "in-batches-of-256": functools.partial(theirs.encode, texts, batch_size=256),
    }
    assert (calls["ours"]() * calls["sentence-transformers"]()).sum(1).min() > 0.999
    return wall_us(calls, repeats=5)


def main() -> None:
    report = Report(__doc__, torch.cuda.get_device_name())
    with zoo.made(MAKERS) as folders:
        report.compare(
            {"BERT-base 1 x 32": short_query(folders["bert"])}, [("ours", "torch-compile")]
        )
    with tempfile.TemporaryDirectory() as scratch:
        times = many_texts(te_softmax.export_pretrained(MINI_LM, scratch, dtype="float16"))
    report.compare({f"MiniLM {TEXTS} texts": times}, [("ours", peer) for peer in [*times][1:]])


if __name__ == "__main__":
    main()
