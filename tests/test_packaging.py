import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

from support import DEADLINE, run_script

import shmres


def test_another_operating_system_is_refused_in_one_sentence():
    source = "import runpy, sys; sys.platform = 'darwin'; runpy.run_path('setup.py')"
    root = Path(__file__).parent.parent
    result = subprocess.run(
        [sys.executable, "-c", source], cwd=root, capture_output=True, text=True
    )
    assert result.returncode == 1
    assert result.stderr.startswith("shmres runs only on Linux")
    assert result.stderr.count("\n") == result.stderr.count(".") == 1


def test_importing_loads_only_what_is_used():
    run_script("""
        import sys
        assert not {"msgpack", "shmres._core", "shmres.store"} & set(sys.modules)
        shmres.FIFOQueue(1, int)
        assert not {"click", "rich", "torch", "shmres.loader", "shmres.table"} & set(sys.modules)
    """)


def test_every_public_name_resolves_and_any_kind_attaches_in_a_fresh_process():
    assert all(hasattr(shmres, name) for name in shmres.__all__)
    assert not hasattr(shmres, "NoSuchName")
    with shmres.Variable(3, shared_name="v"):
        assert run_script("print(shmres.attach('v').read())").stdout == "3\n"


def test_a_fork_during_another_threads_first_use_does_not_hang():
    run_script("""
        import os, sys, threading
        threading.Thread(target=lambda: shmres.Loader).start()
        while "shmres.loader" not in sys.modules:
            pass
        if not os.fork():
            os._exit(not shmres.Loader)
        assert os.wait()[1] == 0
    """)


def test_importing_any_module_starts_no_thread_and_handles_no_signal():
    package = Path(shmres.__file__).parent
    paths = [path.relative_to(package.parent).with_suffix("") for path in package.rglob("*.py")]
    modules = [".".join(path.parts).removesuffix(".__init__") for path in paths]
    left_out = ("shmres.__main__", *([] if find_spec("torch") else ["shmres.torch"]))
    source = """
import importlib, signal, sys, threading
before = [signal.getsignal(number) for number in signal.valid_signals()]
for module in sys.argv[1:]:
    importlib.import_module(module)
assert {"shmres.loader", "shmres.cli", "shmres._core.base.segment"} < set(sys.modules)
assert before == [signal.getsignal(number) for number in signal.valid_signals()]
assert threading.active_count() == 1
"""
    modules = [module for module in modules if not module.startswith(left_out)]
    subprocess.run([sys.executable, "-c", source, *modules], timeout=DEADLINE, check=True)
