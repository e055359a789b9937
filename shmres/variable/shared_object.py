"""SharedObject."""

import ctypes
import gc
import sys
import weakref
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from shmres._core.base.segment import Segment
from shmres._core.base.waiting import deadline_after
from shmres._core.variable.calls import Pin
from shmres.errors import FailedPreconditionError, InvalidArgumentError
from shmres.store import bell
from shmres.store.attachment import Attachment
from shmres.store.handle import ResourceHandle
from shmres.store.resource import IfExists
from shmres.store.spec import Settings, damaged
from shmres.values.whole_value import WholeValue
from shmres.variable import image
from shmres.variable.versioned import Snapshot, Versioned

T = TypeVar("T")
_WORTH_FREEING = 16 << 20  # bytes; collecting garbage takes about as long as building that much


class _NoValue:
    def __repr__(self) -> str:
        return "<none>"


_NO_VALUE: Any = _NoValue()


class SharedObject(Versioned, Generic[T]):
    """Any value that pickles, with a version. All processes hold the bytes of its arrays once.

    >>> shared = shmres.SharedObject(build=lambda: {"layers": [np.zeros(3)]})
    >>> mine = shared.get()
    >>> mine["layers"][0] += 1  # No other value changes.
    >>> shared.get()["layers"][0].tolist(), shared.set(mine)
    ([0.0, 0.0, 0.0], 2)

    - `value`: the first value. An object that has a value already keeps it.
    - `build`: or a function that returns it. One process calls that while the rest wait, and if it
      raises or dies, the next one does. With neither, there is no value until `set`.

    `Resource` explains the other keywords.
    """

    # From the constructor's arguments, until it returns.
    _build: Callable[[], T] | None = None
    _first: tuple[T, image.Image] | None = None

    _for_values: "weakref.ref[Attachment] | None" = None

    def __init__(
        self,
        value: T = _NO_VALUE,
        *,
        build: Callable[[], T] | None = None,
        container: str = "",
        shared_name: str = "",
        persist: bool = False,
        if_exists: IfExists = "attach",
        timeout: float | None = None,
    ) -> None:
        identity = self._identify(container, shared_name)
        if build is not None and not (callable(build) and value is _NO_VALUE):
            raise InvalidArgumentError(
                f"give either a value, or as build= a function that returns one, not "
                f"{'both' if callable(build) else f'this {type(build).__name__}'} [{self._label}]"
            )
        deadline = deadline_after(timeout, self._label)
        carrier = ResourceHandle(container=identity.container, name=identity.name)
        self._type = WholeValue(self._label, carrier)
        self._build = build if value is _NO_VALUE else lambda: value
        try:
            self._open(identity, {}, persist, if_exists, timeout)
            if self._build is not None and not self.version:
                self._fill(deadline)
            built_bytes = self._first[1].size if self._first and build is not None else 0
        finally:
            self._build = self._first = None
        if built_bytes >= _WORTH_FREEING:
            _give_back_free_memory()

    def get(self, *, timeout: float | None = None) -> T:
        """The value, which never changes by itself. Writing to it changes no other.

        Its arrays are mapped copy-on-write. While any of them lives, so do this version and the
        resource's name.
        """
        value: T = self.snapshot(timeout=timeout).value
        return value

    def snapshot(self, *, timeout: float | None = None) -> Snapshot:
        """What `get()` gives, with its version."""
        if (pin := self._pin(deadline_after(timeout, self._label))) is None:
            raise FailedPreconditionError(
                f"{self._label} has no value yet; set one, or call wait_newer(0) if another "
                f"process will"
            )
        # Not this object's own, which `detach()` ends. That one makes the gate needless here.
        attachment = (self._for_values and self._for_values()) or Attachment(self._file)
        self._for_values = weakref.ref(attachment)
        return Snapshot(image.load(self._label, pin, attachment), pin.version)

    def set(self, value: T, *, timeout: float | None = None) -> int:
        """Replace the value, and return the new version. A kill leaves the old one or the new."""
        deadline, new = deadline_after(timeout, self._label), self._image_of(value)
        while (version := self._write(self._core.layout(), new, deadline)) is None:
            pass
        return version

    @property
    def value(self) -> Any:
        """Refused, since an attribute is not shared: use `get()` and `set()`."""
        raise AttributeError("a shared object has no attribute 'value'; use get()")

    @value.setter
    def value(self, value: Any) -> None:
        raise AttributeError(f"setting .value would share nothing; use set() [{self._label}]")

    def stats(self) -> dict[str, Any]:
        """The value's `shared_bytes` are held once, and each `get` unpickles its `pickle_bytes`."""
        common, core = super().stats(), self._core.stats()
        return common | {key: core[key] for key in ("version", "buffers")} | image.sizes(self._core)

    def _pin(self, deadline: int) -> Pin | None:
        if self._core.copy_on_read():  # No call of this kind sets that mode.
            raise damaged(self._label)
        return self._core.pin(deadline)

    def _image_of(self, value: T) -> image.Image:
        pickled, parts, _ = self._type.dumps(value)  # No receipt is awaited, so none is undone.
        return image.Image(pickled, parts)

    def _write(self, expected: int, new: image.Image, deadline: int) -> int | None:
        """None unless the format of the live value, or 0 for none, is as expected."""
        return self._core.write(
            expected, image.FORMAT, new.size, new.offsets, new.arrays, None, deadline
        )

    def _plan(self, attributes: Settings) -> Settings:
        if self._build is not None:
            value = self._build()  # It is kept, since it may hold the only copy of a resource.
            self._first = value, self._image_of(value)
        return {}

    def _bind(self, segment: Segment, *, create: bool) -> None:
        super()._bind(segment, create=create)
        self._type = WholeValue(self._label, self.handle)
        if create:
            self._write_first(deadline_after(None, self._label))

    def _write_first(self, deadline: int) -> None:
        if self._first:
            self._write(0, self._first[1], deadline)

    def _fill(self, deadline: int) -> None:
        """Whoever made it without a value may be waiting for one. The gate picks one builder."""
        file = self._file
        try:
            with file.gate(deadline):
                if not self.version:
                    self._plan({})
                    self._write_first(deadline)
        except BaseException:
            self.detach()
            raise
        finally:
            bell.ring(file.name)


def _give_back_free_memory() -> None:
    """A value that was built lingers in cycles, and then in the allocators that it came from."""
    gc.collect()
    if arrow := sys.modules.get("pyarrow"):
        arrow.default_memory_pool().release_unused()
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):  # Only glibc has it.
        trim(0)
