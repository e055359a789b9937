"""Ctrl-C before any one bytecode leaves the name usable, while the exception is still alive."""

import gc
import itertools
import sys

import pytest
from support import segment_path

import shmres
from shmres import Variable
from shmres.store.segment_file import all_files

# What strikes in a finalizer is only printed.
pytestmark = pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")

# Whatever else they call can only raise into one of these.
WATCHED = ("resource.py", "attaching.py", "attachment.py", "segment_file.py", "restoring.py")


def interrupted(call, number):
    """The exception that ended `call`, if any, and whether it got as far as that bytecode."""
    left = number

    def trace(frame, event, _):
        nonlocal left
        if event == "call":
            frame.f_trace = trace  # Python 3.14 heeds the next line only after this.
            frame.f_trace_opcodes = frame.f_code.co_filename.endswith(WATCHED)
        elif event == "opcode" and (left := left - 1) == -1:
            raise KeyboardInterrupt
        return trace if frame.f_trace_opcodes else None

    previous = sys.gettrace()
    sys._getframe().f_trace_opcodes = True  # Python 3.12 must see some frame ask, before settrace.
    try:
        sys.settrace(trace)
        call()
    except (KeyboardInterrupt, shmres.ShmresError) as error:
        return error, left < 0
    finally:
        sys.settrace(previous)
    return None, left < 0


def make(**options):
    return Variable(1, shared_name="v", **options)


def creating():
    return None, make


def joining():
    return make(), make


def replacing():
    return make(), lambda: make(if_exists="replace")


def being_refused():
    return make(), lambda: make(if_exists="error")


def attaching():
    return make(), lambda: shmres.attach("v")


def detaching():
    return None, make().detach


def destroying():
    return None, make().destroy


def restoring():
    return None, lambda: shmres.restore("file")


@pytest.mark.parametrize(
    "scenario",
    [creating, joining, replacing, being_refused, attaching, detaching, destroying, restoring],
)
@pytest.mark.slow
def test_no_gate_stays_held(scenario, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shmres.save("file", [make()])
    gc.collect()
    for number in itertools.count():
        holder, call = scenario()
        error, was_reached = interrupted(call, number)
        assert not any(file.segment.is_gate_held() for file in all_files()), number
        with make(timeout=0) as survivor:
            del error, call  # whose finalizers must not harm it
            assert (survivor.read(), segment_path("v").exists()) == (1, True), number
            survivor.destroy()
        del holder
        if not was_reached:
            break
    assert number > 100


def test_detach_can_be_repeated_after_ctrl_c():
    for number in itertools.count():
        variable = make()
        _error, was_reached = interrupted(variable.detach, number)
        variable.detach()
        assert not segment_path("v").exists(), number
        if not was_reached:
            break
    assert number > 100
