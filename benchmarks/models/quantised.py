"""A Llama of 1.24B with fp16, int8 and int4 weights through `Generator`, in microseconds.

A step has 1000 cached tokens. Each model's logits are first held against the source's.
"""

import functools

import torch

import onnx_ops
from harness.report import Report
from harness.timing import wall_us
from models import mixes, zoo
from models.steps import CACHED, IN_STEP, Step
from peers import genai

# In units of fp16's precision. Random weights suffer more from rounding than trained ones.
ERRORS = {"llama": 8, "llama-int8": 80, "llama-int4": 800}
MAKERS = {
    "llama": zoo.export("llama"),
    **{f"llama-{kind}": zoo.export("llama", weights=kind) for kind in ("int8", "int4")},
    **genai.makers("int4"),
}


def main() -> None:
    report, model = Report(__doc__, torch.cuda.get_device_name()), zoo.decoder("llama")
    pairs = [("llama-int8", "llama"), ("llama-int4", "llama")]
    with zoo.made(MAKERS) as folders:
        ours = {name: onnx_ops.Generator(folders[name], **IN_STEP) for name in ERRORS}
        for size in (1, 16):
            step = Step(model, size)
            calls = {name: step.ours(each, units=ERRORS[name]) for name, each in ours.items()}
            if size == 1 and (built := folders.get("genai-int4")):
                calls["genai-int4"] = genai.steps(built, step, units=ERRORS["llama-int4"])
            times = wall_us(calls, 100)
            report.compare({f"step batch {size}": times}, [*pairs, ("llama-int4", "genai-int4")])

    def first_token(generator: onnx_ops.Generator) -> object:
        return generator.generate(mixes.prompts(CACHED), max_new_tokens=1)

    calls = {name: functools.partial(first_token, each) for name, each in ours.items()}
    report.compare({f"prompt of {CACHED}": wall_us(calls, 20)}, pairs)


if __name__ == "__main__":
    main()
