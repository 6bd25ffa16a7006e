"""Runs the benchmarks, keeps their times as CSV, and draws the README's plot from those."""

import argparse
import os
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).parent
# name: module
ALL = {
    "attention": "ops.attention",
    "training": "ops.training",
    "variants": "ops.variants",
    "float32": "ops.float32",
    "softmax": "ops.softmax",
    "decode_step": "models.decode_step",
    "llama_step": "models.llama_step",
    "decoders": "models.decoders",
    "quantised": "models.quantised",
    "serving": "models.serving",
    "encoder": "models.encoder",
    "embedding": "models.embedding",
    "cpu_generation": "models.cpu_generation",
    "cpu_serving": "models.cpu_serving",
    "cpu_encoder": "models.cpu_encoder",
    "cpu_exporters": "models.cpu_exporters",
    "cpu_quantised": "models.cpu_quantised",
    "scaling": "ops.scaling",
    "endurance": "models.endurance",
    "plot": "harness.plot",
}
IN_ROWS = ("attention", "training", "variants")
ON_THE_GPU = list(ALL)[: list(ALL).index("cpu_generation")]


def run(name: str, results: Path, only: str | None) -> bool:
    """In a process of its own, since the profiler leaves every later launch slower."""
    target = [str(results)] if name == "plot" else ["--csv", str(results / f"{name}.csv")]
    if only:
        target = [f"--only={only}"]
    path = os.pathsep.join(filter(None, [str(HERE), os.environ.get("PYTHONPATH")]))
    # -P keeps the working folder off the path, so that the installed packages are measured.
    command = [sys.executable, "-P", "-m", ALL[name], *target]
    return subprocess.run(command, env=os.environ | {"PYTHONPATH": path}).returncode == 0


def main() -> int:
    parser = argparse.ArgumentParser(prog="python benchmarks", description=__doc__)
    parser.add_argument(
        "names", nargs="*", metavar="NAME", help=f"of {', '.join(ALL)}; default: all"
    )
    kept = parser.add_mutually_exclusive_group()
    kept.add_argument("--results", type=Path, default=HERE / "results", help="the folder to fill")
    kept.add_argument(
        "--only",
        metavar="PATTERN",
        help=f"for {', '.join(IN_ROWS)}: print the rows that match this regular expression",
    )
    arguments = parser.parse_args()
    names = arguments.names or ALL
    if unknown := [name for name in names if name not in ALL]:
        parser.error(f"there is no benchmark {unknown[0]!r}; choose from {', '.join(ALL)}")
    if arguments.only and (whole := [name for name in names if name not in IN_ROWS]):
        parser.error(f"{whole[0]} has no rows to choose; give --only with {', '.join(IN_ROWS)}")
    if need_a_gpu := [name for name in names if name in ON_THE_GPU]:
        from onnx_ops.runtime import devices

        if problem := devices.cuda_problem():
            parser.error(f"{need_a_gpu[0]} needs a GPU: {problem}")

    arguments.results.mkdir(parents=True, exist_ok=True)
    failed = []
    for name in names:
        print(f"== {name}", flush=True)
        if not run(name, arguments.results, arguments.only):
            failed.append(name)
    if failed:
        print(f"failed: {', '.join(failed)}", file=sys.stderr)
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
