"""What a file holds beside the states, in a record that `torch.load` passes over."""

import json
from pathlib import Path
from typing import Any, NamedTuple, Self

import torch

from shmres.errors import DataLossError, FailedPreconditionError
from shmres.loader import generators
from shmres.store.spec import MALFORMED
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
    optimizers: dict[str, str] | None = None
    """The name of each one's class. None, here and below, if the file does not say."""
    saved_as: str | None = None
    """Its path within the folder."""

    def as_records(self) -> dict[str, bytes]:
        return {_RECORD: json.dumps({"format": _FORMAT} | self._asdict()).encode()}

    @classmethod
    def read(cls, path: Path) -> Self:
        """Of a file that matches its checksum."""
        try:
            stored = json.loads(archive.read(path, _RECORD))
            if (found := stored.pop("format")) != _FORMAT:
                raise FailedPreconditionError(
                    f"{path} has format {found}, and this release reads {_FORMAT}; upgrade shmres"
                )
            (notes := cls(**stored))._check()
        except (*MALFORMED, RecursionError) as error:
            raise DataLossError(f"{path.name} has no sound {_RECORD} ({error})") from None
        if notes.saved_as not in (None, name_in_folder(path)):
            raise DataLossError(f"{path.name} was saved as {notes.saved_as!r}")
        return notes

    def _check(self) -> None:
        kinds = int, list, dict, dict, dict, dict | None, str | None
        if not all(map(isinstance, self, kinds)) or self.ranks < 1:
            raise ValueError("a value is out of place, or out of range")
        if not self.generators.keys() >= set(generators.GLOBALS):
            raise ValueError("a generator is missing")

    def try_generators(self) -> None:
        """Only they can tell whether the states suit them."""
        try:
            with generators.kept():
                generators.restore(self.generators, generators.the_globals())
        except DataLossError:  # whose words are a loader's
            raise ValueError("the states of its random generators do not suit these") from None

    def restore_generators(self) -> None:
        if torch.cuda.is_available() and any("cuda" in name for name in self.generators):
            torch.cuda.init()  # type: ignore[no-untyped-call]
        generators.restore(self.generators, _the_generators())


def name_in_folder(path: Path) -> str:
    return f"{path.parent.name}/{path.name}"


def saved_generators() -> dict[str, str]:
    return generators.save(_the_generators())


def _the_generators() -> dict[str, Any]:
    """CUDA has none until it is used."""
    on_gpus = {f"cuda:{n}": one for n, one in enumerate(torch.cuda.default_generators)}
    return generators.the_globals() | on_gpus
