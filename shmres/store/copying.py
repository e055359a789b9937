"""Resources that are copied, or pickled, with their contents, in the form of a checkpoint's."""

import contextlib
import copy
import io
import tempfile
from collections.abc import Iterator
from typing import IO, Any, Self

from shmres._core.base.transfer import Meter, Sink, Source
from shmres.errors import InvalidArgumentError, NotFoundError
from shmres.store import sending
from shmres.store.attaching import attach_by_handle
from shmres.store.handle import ResourceHandle
from shmres.store.resource import Resource
from shmres.store.spec import Settings

_FORMAT = 1


class Mutable(Resource):
    """Data that changes, of which `copy.deepcopy` gives a private copy."""

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        with _saved(self) as (state, file):
            twin: Self = _made(type(self), self.container, self._spec.attributes, state, file)
        memo[id(self)] = twin
        added = {name: one for name, one in vars(self).items() if name[0] != "_"}
        vars(twin).update(copy.deepcopy(added, memo) | vars(twin))
        return twin


class Frozen(Resource):
    """Data that never changes. A plain pickle has it, in case the resource has ended by then."""

    def __reduce__(self) -> tuple[Any, ...]:
        if sending.post() or not self._is_complete():
            return super().__reduce__()
        with _saved(self) as (state, file):
            contents = {"attributes": self._spec.attributes, "state": state, "data": file.read()}
        return _unpickle, (type(self), self.handle.serialize(), contents | {"format": _FORMAT})

    def _is_complete(self) -> bool:
        return True

    def _finish_constructor(self) -> None:
        sending.tell_multiprocessing(type(self))  # type: ignore[arg-type]


def _unpickle(cls: type[Resource], serialized: bytes, contents: Settings) -> Any:
    if contents["format"] != _FORMAT:
        raise InvalidArgumentError(
            f"this pickle of a {cls.__name__} has format {contents['format']!r}, and this release "
            f"of shmres reads format {_FORMAT}; upgrade shmres"
        )
    handle, attributes = ResourceHandle.parse(serialized), contents["attributes"]
    with contextlib.suppress(NotFoundError, InvalidArgumentError):
        live = attach_by_handle(handle, "", 0, cls)
        # A name that the user chose may stand for other data by now.
        if handle.name.startswith("_") or (type(live) is cls and _holds(live, contents)):
            return live
    return _made(cls, handle.container, attributes, contents["state"], io.BytesIO(contents["data"]))


def _holds(resource: Resource, contents: Settings) -> bool:
    with _saved(resource) as (state, file):
        is_alike = (resource._spec.attributes, state) == (contents["attributes"], contents["state"])
        return is_alike and file.read() == contents["data"]


@contextlib.contextmanager
def _saved(resource: Resource) -> Iterator[tuple[Settings, IO[bytes]]]:
    with tempfile.TemporaryFile() as file:
        sink = Sink(file.fileno(), Meter())
        state = resource._kind.save(resource, sink, None)
        sink.flush()
        file.seek(0)
        yield state, file


def _made(
    cls: type[Resource], container: str, attributes: Settings, state: Settings, file: Any
) -> Any:
    kind = cls._kind
    resource = kind.blank("", cls)
    identity = resource._identify(container, "")
    stored = kind.from_stored(attributes, resource._label)
    attributes, details = kind.check_saved(resource, stored, state)
    resource._open(identity, attributes, False, "error", None, details)
    size = file.seek(0, io.SEEK_END)
    file.seek(0)
    kind.load(resource, Source(file.readinto, size), state)
    return resource
