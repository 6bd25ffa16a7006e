"""SmolLM2-135M in fp32 on the CPU: uneven prompts, threads and a chat, in microseconds."""

import tempfile

import transformers

import te_softmax
from harness.machine import cpu_name
from harness.report import Report
from harness.sessions import cpu_options
from models import mixes
from onnx_ops import Generator


def main() -> None:
    report = Report(__doc__, cpu_name())
    model = transformers.AutoModelForCausalLM.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    model.generation_config.eos_token_id = None  # so that every answer has its full length
    with tempfile.TemporaryDirectory() as scratch:
        folder = te_softmax.export_pretrained(model, scratch)
        ours, plain = (
            Generator(folder, device="cpu", options=cpu_options(), reuse_prefixes=reuses)
            for reuses in (True, False)
        )
        for case, times in (
            ("1000 and 7 of 40", lambda: mixes.uneven(ours, [1000] + [40] * 7, 21)),
            ("8 threads", lambda: mixes.threads(ours, 40)),
            ("fifth turn", lambda: mixes.fifth_turn({"reuse": ours, "no-reuse": plain}, 1)),
        ):
            measured = times()
            first, second = measured
            report.compare({case: measured}, [(first, second)])


if __name__ == "__main__":
    main()
