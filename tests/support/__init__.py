"""What the tests share: references, problems, ways to run them, and tiny models."""

from pathlib import Path

import pytest

pytest.register_assert_rewrite("support.drop_ins", "support.fusion")

ROOT = Path(__file__).parents[2]
FIXTURES = ROOT / "tests" / "fixtures"
