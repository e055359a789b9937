"""What a file holds beside the states, in a record that `torch.load` passes over."""

import json
from pathlib import Path
from typing import Any, NamedTuple, Self

import torch

from shmres.errors import FailedPreconditionError
from shmres.loader import generators
from shmres.torch.checkpointer.shards import Layouts
from shmres.writer import archive

_FORMAT = 1
_RECORD = "shmres.json"


class Notes(NamedTuple):
    ranks: int
    shared: list[str]
    """The entries that only the first rank's file has."""
    layouts: dict[str, Layouts]
    parameter_shapes: dict[str, Any]
    generators: dict[str, str]

    def as_records(self) -> dict[str, bytes]:
        return {_RECORD: json.dumps({"format": _FORMAT} | self._asdict()).encode()}

    @classmethod
    def read(cls, path: Path) -> Self:
        stored = json.loads(archive.read(path, _RECORD))
        if (found := stored.pop("format")) != _FORMAT:
            raise FailedPreconditionError(
                f"{path} has format {found}, and this release reads {_FORMAT}; upgrade shmres"
            )
        return cls(**stored)

    def restore_generators(self) -> None:
        if torch.cuda.is_available() and any("cuda" in name for name in self.generators):
            torch.cuda.init()  # type: ignore[no-untyped-call]
        generators.restore(self.generators, _the_generators())


def saved_generators() -> dict[str, str]:
    return generators.save(_the_generators())


def _the_generators() -> dict[str, Any]:
    """CUDA has none until it is used."""
    on_gpus = {f"cuda:{n}": one for n, one in enumerate(torch.cuda.default_generators)}
    return generators.the_globals() | on_gpus
