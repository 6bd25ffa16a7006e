"""Runs the benchmarks, keeps their times as CSV, and draws the README's plot from those."""

import argparse
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).parent
ON_THE_GPU = ("attention", "training", "float32", "softmax", "decode_step", "llama_step", "encoder")
ALL = (*ON_THE_GPU, "cpu_generation", "cpu_encoder", "scaling", "endurance", "plot")


def main() -> int:
    parser = argparse.ArgumentParser(prog="python benchmarks", description=__doc__)
    parser.add_argument(
        "names", nargs="*", metavar="NAME", help=f"of {', '.join(ALL)}; default: all"
    )
    parser.add_argument("--results", type=Path, default=HERE / "results", help="the folder to fill")
    arguments = parser.parse_args()
    names = arguments.names or ALL
    if unknown := [name for name in names if name not in ALL]:
        parser.error(f"there is no benchmark {unknown[0]!r}; choose from {', '.join(ALL)}")
    if need_a_gpu := [name for name in names if name in ON_THE_GPU]:
        from onnx_ops.runtime import sessions

        if problem := sessions.cuda_problem():
            parser.error(f"{need_a_gpu[0]} needs a GPU: {problem}")

    arguments.results.mkdir(parents=True, exist_ok=True)
    failed = []
    for name in names:
        print(f"== {name}", flush=True)
        # A process each, since the profiler leaves every later launch slower.
        target = (
            [arguments.results] if name == "plot" else ["--csv", arguments.results / f"{name}.csv"]
        )
        if subprocess.run([sys.executable, HERE / f"{name}.py", *target]).returncode:
            failed.append(name)
    if failed:
        print(f"failed: {', '.join(failed)}", file=sys.stderr)
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
