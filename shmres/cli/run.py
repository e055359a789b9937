"""`shmres run`: a Python program, unchanged, whose DataLoaders use shmres's workers."""

import json
import os
import re
import shutil
import sys
from pathlib import Path

import click

from shmres.errors import InvalidArgumentError
from shmres.store.arguments import time_limit

_STARTUP = str(Path(__file__).with_name("startup"))


@click.command(context_settings={"allow_interspersed_args": False})
@click.option("-m", "is_module", is_flag=True, help="PROGRAM is a module, as in `python -m`.")
@click.option(
    "--sample-timeout",
    type=float,
    metavar="SECONDS",
    help="Replace a worker that spends longer on one sample.",
)
@click.option(
    "--max-skipped",
    type=click.IntRange(0, 2**63 - 1),
    metavar="COUNT",
    help="Leave out up to this many samples of each loader that raise, kill or hang.",
)
@click.argument("program")
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED)
def run(is_module: bool, program: str, arguments: tuple[str, ...], **limits: float | None) -> None:
    """Run a Python program with torch's DataLoaders on shmres's workers."""
    if sys.flags.ignore_environment or sys.flags.no_site:
        raise click.UsageError(
            "it works through PYTHONPATH, which -E, -I and -S switch off; leave those out, or "
            "call shmres.torch.install() in the program"
        )
    if not is_module and not os.path.exists(program) and shutil.which(program):
        raise click.UsageError(
            f"PROGRAM is a Python file, not a command such as {program}; use "
            f"`shmres run train.py`, or `torchrun ... -m shmres run train.py`"
        )
    try:
        time_limit("shmres run", "--sample-timeout", limits["sample_timeout"])
    except InvalidArgumentError as error:
        raise click.UsageError(str(error)) from None
    os.environ["SHMRES_RUN_LIMITS"] = json.dumps(limits)
    paths = [path for path in os.environ.get("PYTHONPATH", "").split(os.pathsep) if path]
    os.environ["PYTHONPATH"] = os.pathsep.join(dict.fromkeys([_STARTUP, *paths]))
    # Python's own options, such as torchrun's -u, come before what started this command.
    options = sys.orig_argv[1 : -len(sys.argv)]
    if options and re.fullmatch("-[a-zA-Z]*m", options[-1]):
        options[-1:] = [options[-1][:-1]] * (options[-1] != "-m")
    # The process becomes the program, so its signals, exit code and tracebacks are its own.
    os.execv(sys.executable, [sys.executable, *options, *["-m"] * is_module, program, *arguments])
