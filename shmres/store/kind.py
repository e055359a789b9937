"""Kind: all that the store, checkpoints and the command line know of one kind of resource."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from shmres._core.base.transfer import Sink, Source
from shmres.errors import FailedPreconditionError
from shmres.importing import import_module
from shmres.store.line import Line, Reading
from shmres.store.segment_file import SegmentFile
from shmres.store.spec import Settings, Spec, damaged

if TYPE_CHECKING:
    from shmres.store.resource import Resource

R = TypeVar("R", bound="Resource")

_modules: dict[str, str] = {}
_kinds: dict[str, "Kind[Any]"] = {}


class Kind(Generic[R]):
    """Each kind subclasses this, and is tied to its class by `define`.

    The defaults suit a kind that holds no data and has nothing to show.
    """

    name: str
    """As segments and checkpoints store it."""
    type_name = ""
    type_hash = 0
    """With `type_name`, what its handles say."""
    version = 1
    """Of the body that this release writes."""
    also_reads: tuple[int, ...] = ()
    """Older versions that it uses as they are. Any other older one is migrated."""
    required: tuple[str, ...] = ()
    """The attributes that it has had from the start."""
    defaults: Mapping[str, Any] = {}
    """Those added since, each with the value that it has in whatever was stored without it."""
    holds_data = False
    """Whether it can be saved."""

    resource_class: type[R]

    @classmethod
    def define(cls, resource_class: type[Any], name: str = "") -> None:
        """Make it the kind of that class, which `find_kind` finds by `name` or else by its own."""
        kind = resource_class._kind = cls()
        kind.name, kind.resource_class = name or resource_class.__name__, resource_class
        _kinds[kind.name] = kind

    def blank(self, label: str, cls: "type[Resource] | None" = None) -> R:
        """An object that is yet to be bound to a segment, of the subclass `cls` if that suits."""
        chosen = cls if cls and issubclass(cls, self.resource_class) else self.resource_class
        resource = chosen.__new__(chosen)
        resource._label = label
        return resource

    # Attributes.

    def from_stored(self, stored: Settings, label: str) -> Settings:
        """With the defaults filled in. Missing attributes and a newer release's are refused."""
        if not (isinstance(stored, dict) and stored.keys() >= set(self.required)):
            raise damaged(label)
        if unknown := [key for key in stored if key not in (*self.required, *self.defaults)]:
            raise FailedPreconditionError(
                f"{label} has the option {unknown[0]!r} of a newer shmres; upgrade shmres"
            )
        return stored | {key: value for key, value in self.defaults.items() if key not in stored}

    def check_spec(self, resource: R, attributes: Settings, details: Settings) -> Settings:
        """A segment's attributes as a constructor would give them, for a blank resource.

        It raises unless `_bind` can trust them and the details.
        """
        return attributes

    # Older bodies.

    @property
    def versions(self) -> tuple[int, ...]:
        return (*self.also_reads, self.version)

    def migrate(self, file: SegmentFile, spec: Spec) -> None:
        """Bring an older body up to `version`, so that a kill leaves the old one or the new, whole.

        The gate is held, nobody is attached, and `file.segment` has not been opened. Afterwards the
        name is opened afresh, so the new body may be in another file.
        """
        raise NotImplementedError(f"{self.name} has version {self.version}, but no migration")

    def stats_of_older_body(self, file: SegmentFile, spec: Spec) -> dict[str, Any]:
        """For the command line, which looks without migrating. `file.segment` is open."""
        return {}

    # Checkpoints.

    def holds_pickles(self, attributes: Settings) -> bool:
        """Whether using such a resource unpickles its contents."""
        return False

    def saved_bytes(self, resource: R) -> int:
        """About how much `save` will write."""
        stats = resource.stats()
        size: int = stats.get("bytes_used", stats["bytes"])
        return size

    def save(self, resource: R, sink: Sink, timeout: float | None) -> Settings:
        """Write the contents as of one moment, and return the rest of the state."""
        raise NotImplementedError

    def check_saved(
        self, resource: R, attributes: Settings, state: Settings
    ) -> tuple[Settings, Settings]:
        """The attributes and details for a blank resource, checked as a constructor's would be."""
        raise NotImplementedError

    def load(self, resource: R, source: Source, state: Settings) -> None:
        """Fill a new resource with what `save` gave."""
        raise NotImplementedError

    # The command line.

    def line(self, reading: Reading) -> Line:
        """What `ls` and `top` show of a resource, from its attributes and stats."""
        return Line()

    def readable(self, attributes: Settings) -> Settings:
        """The attributes as JSON can hold them and people can read them."""
        return attributes


def register(module: str, *names: str) -> None:
    """Say which module defines the named kinds."""
    _modules.update(dict.fromkeys(names, module))


def find_kind(name: str, label: str) -> Kind[Any]:
    if name in _modules:
        import_module(_modules[name])
    if name not in _kinds:
        raise FailedPreconditionError(f"{label} was made by a newer shmres; upgrade shmres")
    return _kinds[name]
