"""What the tests share: references, problems, ways to run them, and tiny models."""

from pathlib import Path

ROOT = Path(__file__).parents[2]
FIXTURES = ROOT / "tests" / "fixtures"
