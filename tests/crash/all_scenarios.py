"""The scenarios of every `*_scenarios.py` in this folder."""

import importlib
from pathlib import Path

from scenarios import FURTHER, SCENARIOS

__all__ = ["FURTHER", "SCENARIOS"]

for path in sorted(Path(__file__).parent.glob("*_scenarios.py")):
    importlib.import_module(path.stem)
