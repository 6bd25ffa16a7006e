"""The C API's page shows a program that builds and prints what the page says."""

import os
import re
import subprocess
import sys
from pathlib import Path

from support import ROOT

PAGE = (ROOT / "docs/c-api.md").read_text()


def block(language):
    return re.search(rf"^```{language}\n(.*?)^```", PAGE, re.MULTILINE | re.DOTALL)[1]


def test_the_page_shows_the_example():
    assert (ROOT / "export_examples/attention.c").read_text().endswith(block("c"))


def test_the_example_builds_and_runs(tmp_path):
    for folder in ("csrc", "export_examples"):
        (tmp_path / folder).symlink_to(ROOT / folder)
    lines = block("console").splitlines()
    commands = "\n".join(line.removeprefix("$ ") for line in lines if line.startswith("$ "))
    env = {**os.environ, "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    result = subprocess.run(
        ["sh", "-ec", commands], cwd=tmp_path, env=env, capture_output=True, text=True
    )
    assert result.stderr == ""
    assert result.stdout.splitlines() == [line for line in lines if not line.startswith("$ ")]
