"""The Python examples in the README and the docs run as they stand."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
from support import DEADLINE

ROOT = Path(__file__).parent.parent
EXAMPLES = [
    pytest.param(source, id=f"{page.stem}-{number}")
    for page in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
    for number, source in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(), re.S))
]


@pytest.mark.parametrize("source", EXAMPLES)
def test_example_runs_cleanly(source, tmp_path):
    if "import torch" in source:
        pytest.importorskip("torch", reason="needs PyTorch: make test TORCH=torch==2.13.0")
    (tmp_path / "example.py").write_text(source)
    command = [sys.executable, "example.py"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=DEADLINE)
    assert (result.returncode, result.stderr) == (0, "")
