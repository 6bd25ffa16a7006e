"""A benchmark as tables of rows, which can be chosen by name and fail one by one."""

import contextlib
import re
import sys
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch

from harness import workers
from harness.report import Report, command_line
from harness.workers import Failure, Row


class Table(NamedTuple):
    rows: Mapping[str, Row]
    ratios: Sequence[tuple[str, str]] = ()  # whose speed over whose


def fill(report: Report, tables: Sequence[Table], only: str = "") -> list[str]:
    """Measures the rows whose names match `only`, and returns the names of those that failed."""
    rows = {case: row for t in tables for case, row in t.rows.items() if re.search(only, case)}
    if not rows:
        names = "\n".join(case for table in tables for case in table.rows)
        sys.exit(f"no row matches {only!r}; the rows are:\n{names}")
    failed = []
    with contextlib.closing(workers.measure(rows)) as outcomes:
        for table in tables:
            chosen, measured = [case for case in table.rows if case in rows], []
            for case, outcome in zip(chosen, outcomes, strict=False):
                if isinstance(outcome, Failure):
                    print(f"FAILED {case}: {outcome.reason}", flush=True)
                    failed.append(case)
                else:
                    report.add(case, outcome)
                    measured.append(outcome)
            # A mean over the rows that happened to pass would not be the table's.
            if len(measured) == len(chosen):
                report.means(measured, table.ratios)
    return failed


def main(description: str | None, tables: Sequence[Table]) -> None:
    parser = command_line(description)
    parser.add_argument("--only", default="", help="a regular expression that chooses rows")
    arguments = parser.parse_args()
    report = Report(description, torch.cuda.get_device_name(), arguments=arguments)
    if failed := fill(report, tables, arguments.only):
        sys.exit(f"FAILED: {'; '.join(failed)}")
