"""Draws our speed over the peers from the CSV files in a folder, as speed.svg beside them."""

import argparse
import csv
from collections import defaultdict
from pathlib import Path

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

Times = dict[str, dict[str, float]]

# title, file, group of cases, ours, peer
PANELS = [
    ("Prefill, over cuDNN", "attention", "prefill", "ours", "cudnn"),
    ("Forward and backward, over cuDNN", "training", "training", "ours", "cudnn"),
    ("Decode, over cuDNN", "attention", "decode", "ours", "cudnn"),
    ("Decode in ONNX Runtime, over its own", "attention", "decode", "ort-ours-cached", "ort-gqa"),
]
# label, file, case, ours, peer
MODELS = [
    ("Llama 1B step, over onnxruntime-genai", "llama_step", "step fp16 batch 1", "ours", "genai"),
    ("The same in int4", "quantised", "step batch 1", "llama-int4", "genai-int4"),
    (
        "GPT-2 step, over a hand-built graph",
        "decode_step",
        "step fp16 batch 1",
        "ours",
        "hand-built-gqa",
    ),
    ("Qwen2 prompts, over eager PyTorch", "decoders", "qwen2 prompts 8 x 1000", "ours", "eager"),
    ("BERT query, over torch.compile", "embedding", "BERT-base 1 x 32", "ours", "torch-compile"),
    ("BERT half padded, over a hand-built graph", "encoder", "53% real", "ours", "mha-bias"),
    (
        "MiniLM, over sentence-transformers in batches of 256",
        "embedding",
        "MiniLM 4000 texts",
        "ours",
        "in-batches-of-256",
    ),
]
COLOURS = {"fp16": "#1f5fa8", "bf16": "#8fb8e0"}


def read(path: Path) -> tuple[Times, str]:
    times: Times = defaultdict(dict)
    with path.open(newline="") as file:
        rows = list(csv.DictReader(file))
    for row in rows:
        times[row["case"]][row["what"]] = float(row["microseconds"])
    return times, rows[0]["machine"]


def label(shape: str) -> str:
    """(4, 32, 8, 2048, 128, True) becomes 4, 32/8, 2048, 128, causal."""
    batch, heads, kv_heads, length, size, *causal = shape.strip("()").split(", ")
    heads = heads if heads == kv_heads else f"{heads}/{kv_heads}"
    return ", ".join([batch, heads, length, size, *["causal"] * (causal == ["True"])])


def draw(axes: Axes, times: Times, group: str, ours: str, peer: str) -> None:
    for offset, (dtype, colour) in zip((-0.2, 0.2), COLOURS.items(), strict=True):
        prefix = f"{group} {dtype} "
        speeds = {
            label(case.removeprefix(prefix)): row[peer] / row[ours]
            for case, row in times.items()
            if case.startswith(prefix)
        }
        places = [i + offset for i in range(len(speeds))]
        bars = axes.barh(places, list(speeds.values()), 0.4, color=colour, label=dtype)
        axes.bar_label(bars, fmt="%.2f", padding=2, fontsize=7)
    axes.set_yticks(range(len(speeds)), list(speeds))
    axes.set(xlim=(0, 2.5), ylim=(len(speeds) - 0.5, -0.5))


def draw_models(axes: Axes, folder: Path) -> None:
    """Leaves out those whose peer was not installed."""
    speeds = {}
    for name, file, case, ours, peer in MODELS:
        if peer in (row := read(folder / f"{file}.csv")[0][case]):
            speeds[name] = row[peer] / row[ours]
    bars = axes.barh(list(speeds), list(speeds.values()), 0.6, color=COLOURS["fp16"])
    axes.bar_label(bars, fmt="%.2f", padding=2)
    axes.invert_yaxis()
    axes.set_title("Whole models", loc="left")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    names = sorted({name for _, name, *_ in (*PANELS, *MODELS)})
    if missing := [name for name in names if not (folder / f"{name}.csv").exists()]:
        parser.error(f"{folder} has no times yet; run these first: {' '.join(missing)}")

    # With these, and no date, equal times give an equal file.
    matplotlib.rcParams.update({"font.size": 8, "svg.fonttype": "none", "svg.hashsalt": "speed"})
    figure = Figure(figsize=(9.5, 7), layout="constrained")
    grid = figure.add_gridspec(2, height_ratios=(1, 2))
    top, rest = (figure.add_subfigure(grid[row]) for row in range(2))
    draw_models(top.subplots(), folder)
    for axes, (title, name, *series) in zip(rest.subplots(2, 2).flat, PANELS, strict=True):
        times, machine = read(folder / f"{name}.csv")
        draw(axes, times, *series)
        axes.set_title(title, loc="left")
    for axes in figure.axes:
        axes.axvline(1, color="black", linewidth=0.8, zorder=0)
        axes.spines[["top", "right"]].set_visible(False)
    rest.axes[0].legend(frameon=False)
    figure.supxlabel(f"Shapes are batch, heads, length, head size. {machine}", fontsize=8)
    figure.savefig(folder / "speed.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
