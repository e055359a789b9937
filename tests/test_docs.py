"""The examples in the manual and in the docstrings run as they stand, and the links resolve."""

import contextlib
import doctest
import importlib
import inspect
import io
import multiprocessing
import re
import runpy
import subprocess
import sys
import threading
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from support import DEADLINE, FORK

import shmres

ROOT = Path(__file__).resolve().parent.parent
DOCS = ROOT / "docs"
PAGES = {page: page.read_text() for page in [ROOT / "README.md", *sorted(DOCS.rglob("*.md"))]}
EXAMPLES = [
    pytest.param(source, id=f"{page.relative_to(ROOT).with_suffix('')}-{number}")
    for page, text in PAGES.items()
    for number, source in enumerate(re.findall(r"```python\n(.*?)```", text, re.S))
]
FORKS_BY_DEFAULT = multiprocessing.get_all_start_methods()[0] == "fork"


def import_torch():
    """In this process, so that the forked examples need not."""
    pytest.importorskip("torch", reason="needs PyTorch: make test TORCH=torch==2.13.0")
    return importlib.import_module("shmres.torch")


def public_classes(module):
    return [name for name in module.__all__ if inspect.isclass(getattr(module, name))]


@pytest.fixture
def run_cleanly(tmp_path, capfd):
    """Runs a function in a forked process and an empty folder. It must write no errors."""

    def child(function):
        # pytest's own hooks would keep what they are given, in this process, and print nothing.
        sys.unraisablehook, threading.excepthook = sys.__unraisablehook__, threading.__excepthook__
        sys.stdin = io.StringIO("\n")  # for an example that waits for Enter
        with contextlib.chdir(tmp_path):
            function()

    def run(function):
        process = FORK.Process(target=child, args=(function,))
        process.start()
        process.join(DEADLINE)
        output, errors = capfd.readouterr()
        assert (process.exitcode, errors) == (0, ""), output + errors

    return run


@pytest.mark.parametrize("source", EXAMPLES)
def test_a_pages_example_runs(source, run_cleanly):
    if re.search(r"^(import|from) (shmres\.)?torch", source, re.M):
        import_torch()
    if "import pandas" in source:
        pytest.importorskip("pandas"), pytest.importorskip("pyarrow")

    says_it_warns = "RuntimeWarning" in source

    def run():
        Path("example.py").write_text(source)
        with pytest.warns(RuntimeWarning) if says_it_warns else contextlib.nullcontext():
            runpy.run_path("example.py", run_name="__main__")

    def run_as_a_program():
        """A forked child's own children are forked too, whatever Python's default is."""
        Path("example.py").write_text(source)
        command = [sys.executable, "-W", "error", "-W", "default::RuntimeWarning", "example.py"]
        result = subprocess.run(command, input="\n", stderr=subprocess.PIPE, text=True)
        assert result.returncode == 0, result.stderr
        assert "RuntimeWarning" in result.stderr if says_it_warns else not result.stderr, result

    run_cleanly(run if FORKS_BY_DEFAULT else run_as_a_program)


def check_docstring(cls):
    names = {"np": np, "shmres": shmres}
    test = doctest.DocTestParser().get_doctest(cls.__doc__ or "", names, cls.__name__, None, 0)
    assert test.examples, f"the docstring of {cls.__name__} has no example"
    assert not doctest.DocTestRunner(verbose=False, optionflags=doctest.ELLIPSIS).run(test).failed


@pytest.mark.parametrize("name", public_classes(shmres))
def test_a_public_class_has_an_example_that_runs(name, run_cleanly):
    run_cleanly(lambda: check_docstring(getattr(shmres, name)))


def test_so_has_each_class_for_torch(run_cleanly):
    module = import_torch()
    run_cleanly(lambda: [check_docstring(getattr(module, name)) for name in public_classes(module)])


def prose(page):
    return re.sub(r"```.*?```", "", PAGES[page], flags=re.S)


def links(page):
    """The file and the anchor of each link within the project."""
    for target in re.findall(r"\]\((?!https?:)([^)]+)\)", prose(page)):
        path, _, anchor = target.partition("#")
        yield (page.parent / path).resolve() if path else page, anchor


def anchors(page):
    """As GitHub makes them."""
    headings = re.findall(r"^#+ (.+)", prose(page), re.M)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_every_link_resolves():
    broken = [
        f"{page.name}: {file.name}#{anchor}"
        for page in PAGES
        for file, anchor in links(page)
        if not file.exists() or (anchor and anchor not in anchors(file))
    ]
    assert not broken


def test_the_index_leads_to_every_page():
    index = DOCS / "README.md"
    assert set(PAGES) - {file for file, _ in links(index)} == {ROOT / "README.md", index}


def test_the_chart_shows_the_figures_in_the_tables(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    run_all = importlib.import_module("run_all")
    drawn = set(ElementTree.parse(run_all.CHART).getroot().itertext())
    captions = {bar.caption for bar in run_all.headline_bars()}
    assert captions <= drawn, "run benchmarks/run_all.py --redraw"
