"""Tasks in a module that spawned workers can import."""

import os
import signal
import sys
import time
from pathlib import Path


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def count_try(path):
    """How often that file has been tried, with this time."""
    with Path(path).open("ab") as file:
        file.write(b".")
        return file.tell()


def die_at(number, fatal, folder):
    count_try(folder / str(number))
    return die() if number == fatal else number


def wait_for(path):
    Path(f"{path} awaited").touch()
    while not Path(path).exists():
        time.sleep(0.002)
    return os.getpid()


def pid(_=None):
    return os.getpid()


def square(number, plus=0):
    if number % 7 == 6:
        raise KeyError(number)
    return number * number + plus


def set_variable(value):
    os.environ["POOL_TEST"] = value


class Unloadable:
    def __reduce__(self):
        return int, ("not a number",)


class Exiting:
    def __reduce__(self):
        return sys.exit, (4,)


class NeedsTwo(Exception):
    def __init__(self, first, second):
        super().__init__(first)


def raise_needs_two():
    raise NeedsTwo(1, 2)
