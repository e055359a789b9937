"""The `shmres` command. Its flags, exit codes and JSON are public; these modules are not."""

from shmres.cli.commands import main

__all__ = ["main"]
