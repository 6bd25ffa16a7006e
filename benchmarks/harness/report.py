"""Prints a benchmark's times, and keeps them as CSV."""

import argparse
import csv
import statistics
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

import onnxruntime as ort
import torch

ort.set_default_logger_severity(3)


def command_line(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--csv", type=Path, help="also write every time to this file")
    return parser


class Report:
    """Prints rows of times, and writes them as CSV if asked to on the command line."""

    def __init__(
        self,
        description: str | None,
        machine: str,
        column: str = "microseconds",
        arguments: argparse.Namespace | None = None,
    ) -> None:
        arguments = arguments or command_line(description).parse_args()
        self._path, self._column = arguments.csv, column
        self._machine = f"{machine}; torch {torch.__version__}; onnxruntime {ort.__version__}"
        self._rows: list[dict[str, Any]] = []
        print(self._machine)

    def add(self, case: str, times: Mapping[str, float]) -> None:
        print(
            f"{case:<51} " + "  ".join(f"{name} {us:.1f}" for name, us in times.items()), flush=True
        )
        self._rows += [
            {"case": case, "what": name, self._column: round(us, 2), "machine": self._machine}
            for name, us in times.items()
        ]
        if self._path:
            with self._path.open("w", newline="") as file:
                writer = csv.DictWriter(file, list(self._rows[0]), lineterminator="\n")
                writer.writeheader()
                writer.writerows(self._rows)

    def compare(
        self, rows: Mapping[str, Mapping[str, float]], pairs: Iterable[tuple[str, str]]
    ) -> None:
        for case, times in rows.items():
            self.add(case, times)
        self.means(rows.values(), pairs)

    def means(
        self, rows: Collection[Mapping[str, float]], pairs: Iterable[tuple[str, str]]
    ) -> None:
        """Prints the speed of one contestant over another where both ran."""
        for ours, peer in pairs:
            if ratios := [times[peer] / times[ours] for times in rows if peer in times]:
                mean = statistics.geometric_mean(ratios)
                print(f"  {ours} over {peer}: mean {mean:.2f}, least {min(ratios):.2f}")
