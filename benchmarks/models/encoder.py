"""BERT-base in fp16 on 32 x 512 tokens in ONNX Runtime, in microseconds.

Ours is the tuned file, from token ids to float32 states, and beside it the plain export. The peers
are built by hand around MultiHeadAttention. They are given the lengths, and leave fp16 states.
"""

from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor

import onnx_ops
import te_softmax
from harness.checks import assert_close
from harness.report import Report
from harness.sessions import bound_run
from harness.timing import wall_us
from models import zoo
from onnx_ops.cli.program import main as command
from peers.bert import hand_built

BATCH, WIDTH = 32, 512


def bert() -> Any:
    torch.manual_seed(0)
    model = transformers.BertModel(transformers.BertConfig(), add_pooling_layer=False)
    for name, weight in model.named_parameters():
        if name.endswith("bias"):
            weight.data.normal_(std=0.02)
    return model.eval()


def export(folder: Path) -> None:
    te_softmax.export_pretrained(bert(), folder, dtype="float16", tokenizer=zoo.tokenizer(1000))
    command(["tune", str(folder), str(folder / "tuned.onnx")])


MAKERS = {"bert": export}


@torch.no_grad()
def measure(model: Any, sessions: dict[str, Any], lengths: Tensor) -> dict[str, float]:
    ids = torch.randint(model.config.vocab_size, (BATCH, WIDTH), device="cuda")
    real, types = torch.arange(WIDTH, device="cuda") < lengths[:, None], ids % 2
    inputs = {"input_ids": ids, "attention_mask": real.long(), "token_type_ids": types}
    wanted = model(**inputs).last_hidden_state
    narrow = {"ids": ids.int(), "types": types.int(), "lengths": lengths.int()}
    outputs = {name: wanted.float() for name in sessions}
    outputs |= {"mha-split": wanted.clone(), "mha-bias": wanted.clone()}
    calls = {
        **{k: bound_run(s, inputs, {"last_hidden_state": outputs[k]}) for k, s in sessions.items()},
        "mha-split": hand_built(model, narrow, outputs["mha-split"], one_product=True),
        "mha-bias": hand_built(model, narrow, outputs["mha-bias"], one_product=False),
    }
    for name, call in calls.items():
        outputs[name].zero_()
        torch.cuda.synchronize()
        call()
        assert_close(name, outputs[name][real], wanted[real], units=8)
    return wall_us(calls, repeats=50)


def main() -> None:
    report, model = Report(__doc__, torch.cuda.get_device_name()), bert()
    with zoo.made(MAKERS) as paths:
        sessions = {
            name: onnx_ops.session(paths["bert"] / file, device="cuda")
            for name, file in (("ours", "tuned.onnx"), ("ours-untuned", "model.onnx"))
        }
    model = model.half().cuda()
    for lengths in (np.random.default_rng(1).integers(32, WIDTH + 1, BATCH), np.full(BATCH, WIDTH)):
        report.compare(
            {
                f"{lengths.mean() / WIDTH:.0%} real": measure(
                    model, sessions, torch.tensor(lengths).cuda()
                )
            },
            [("ours", "mha-split"), ("ours", "mha-bias")],
        )


if __name__ == "__main__":
    main()
