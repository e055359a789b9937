"""The base class of all resources: create-or-attach, lifetime and pickling."""

import contextlib
import os
from collections.abc import Callable, Iterator
from typing import Any, ClassVar, Literal, NoReturn, Self

from shmres._core.base.segment import Segment
from shmres._core.base.transfer import Sink, Source
from shmres._core.base.waiting import deadline_after
from shmres.errors import (
    AlreadyExistsError,
    DeadlineExceededError,
    FailedPreconditionError,
    InvalidArgumentError,
    NotFoundError,
)
from shmres.store.attachment import Attachment
from shmres.store.handle import ResourceHandle
from shmres.store.identity import Identity
from shmres.store.segment_file import SegmentFile, claim, polling
from shmres.store.spec import Settings, Spec

IfExists = Literal["attach", "error", "replace"]

_classes: dict[str, type["Resource"]] = {}


class Resource:
    """State in shared memory, which any process of this user reaches by container and name.

    Every constructor takes these keywords:

    - `container`: a group of names. Empty means `$SHMRES_CONTAINER`, or else `localhost`.
    - `shared_name`: empty makes a private name, to be shared by handle, pickle or fork.
    - `persist`: keep the resource until `destroy()`, even when no process is attached.
    - `if_exists`: `"attach"` to a live resource of that name, raise an `"error"`, or `"replace"`.
    - `timeout`: the seconds to wait while another process is creating it.
    """

    _kind: ClassVar[str]
    _type_name: ClassVar[str]
    _type_hash: ClassVar[int]

    _core: Any
    _spec: Spec
    _label: str
    _file: SegmentFile
    _attachment: Attachment

    created: bool
    """Whether the call that made this object created the resource, rather than attaching."""

    def __init_subclass__(cls) -> None:
        if "_kind" in vars(cls):
            _classes[cls._kind] = cls

    @property
    def handle(self) -> ResourceHandle:
        return self._spec.handle

    @property
    def container(self) -> str:
        return self.handle.container

    @property
    def shared_name(self) -> str:
        return self.handle.name

    def stats(self) -> dict[str, Any]:
        """A plain dict that describes the resource now. `bytes` is its share of /dev/shm."""
        self._file.segment.check_usable()
        return {
            "kind": self._kind,
            "container": self.container,
            "shared_name": self.shared_name,
            "persist": self._file.segment.is_persistent(),
            "bytes": self._file.allocated_bytes(),
        }

    def detach(self) -> None:
        """Leave. The resource ends with its last attachment, unless it is persistent.

        Calls through this object, waiting ones included, raise `FailedPreconditionError` from now.
        """
        if not isinstance(self._file, _Gone):
            self._leave(FailedPreconditionError, "was detached; attach to it again")

    def destroy(self, *, timeout: float | None = None) -> None:
        """End the resource now. Every other holder and waiter gets `NotFoundError`."""
        if isinstance(self._file, _Gone) and self._file.error is NotFoundError:
            return
        with self._file.gate(deadline_after(timeout, self._label)):
            self._file.destroy()
        self._leave(NotFoundError, "was destroyed")

    def _leave(self, error: type[Exception], reason: str) -> None:
        self._file.segment.detached = True
        gone: Any = _Gone(error, f"{self._label} {reason}")
        self._core = self._file = gone
        self._attachment.release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.detach()

    def __reduce__(self) -> tuple[Any, ...]:
        # Process.start() drops its arguments before the child has attached to them.
        self._attachment.keep()
        return _unpickle, (type(self), self.handle.serialize())

    def __repr__(self) -> str:
        return f"<{self._label}>" if hasattr(self, "_label") else super().__repr__()

    # What each kind provides.

    def _plan(self, attributes: Settings) -> Settings:
        """Work out the spec's details. Only the creator is asked."""
        return {}

    def _bind(self, segment: Segment, *, create: bool) -> None:
        """Set `_core` from `_spec`, laying out the segment first if `create`."""
        raise NotImplementedError

    def _audit(self) -> None:
        """Check a persistent segment that lay unattended, so that damage cannot crash us."""
        self._core.check(0, distrust=True)

    def _settle(self) -> None:
        """What is left of a constructor's work once `_core` can be trusted."""

    def _differences(self, attributes: Settings) -> Settings:
        """The attributes that forbid attaching, each with its live and its given value."""
        live = self._spec.attributes
        return {key: (live[key], given) for key, given in attributes.items() if live[key] != given}

    def _save(self, sink: Sink, timeout: float | None) -> Settings:
        """Write the contents as of one moment, and return the rest of the state."""
        raise NotImplementedError

    def _saved_bytes(self) -> int:
        """About how much `_save` will write."""
        stats = self.stats()
        size: int = stats.get("bytes_used", stats["bytes"])
        return size

    def _recall(self, attributes: Settings, state: Settings) -> tuple[Settings, Settings]:
        """The attributes and details to restore with, checked as a constructor's would be."""
        raise NotImplementedError

    def _load(self, source: Source, state: Settings) -> None:
        """Fill a new resource with what `_save` gave."""
        raise NotImplementedError

    # Opening.

    def _identify(self, container: str, shared_name: str) -> Identity:
        """A constructor's first step, so that messages about its arguments can name it."""
        identity = Identity.declared(container, shared_name)
        self._label = identity.label(self._kind)
        return identity

    def _open(
        self,
        identity: Identity,
        attributes: Settings,
        persist: bool,
        if_exists: IfExists,
        timeout: float | None,
    ) -> None:
        """A constructor's last step: create the resource, or attach to it."""
        if if_exists not in ("attach", "error", "replace"):
            raise InvalidArgumentError(
                f'{self._label}: if_exists must be "attach", "error" or "replace", '
                f"not {if_exists!r}"
            )
        deadline = deadline_after(timeout, self._label)
        # Planned early, so that bad arguments do not cost the resource that was to be replaced.
        details = self._plan(attributes) if if_exists == "replace" else None
        with claim(identity.file_name, self._label, deadline, if_exists == "replace") as file:
            if file.is_empty():
                details = self._plan(attributes) if details is None else details
                with self._creating(file, identity, attributes, details, persist):
                    return
            if if_exists == "error":
                raise AlreadyExistsError(
                    f'{self._label} already exists; use another name, or if_exists="attach" or '
                    f'"replace"'
                )
            self._spec = open_spec(file)
            self._check_agreement(attributes)
            attachment = Attachment(file)
        self._join(attachment, file, create=False)
        if persist:
            file.segment.make_persistent()

    @contextlib.contextmanager
    def _creating(
        self,
        file: SegmentFile,
        identity: Identity,
        attributes: Settings,
        details: Settings,
        persist: bool,
    ) -> Iterator[None]:
        """Lay out a claimed, empty file. Nobody else can reach it until the block has ended."""
        self._spec = Spec(self._kind, self._new_handle(identity, attributes), attributes, details)
        file.segment.begin(self._spec.pack())
        self._join(Attachment(file), file, create=True)
        try:
            yield
        except BaseException:
            file.unlink()
            self.detach()
            raise
        if persist:
            file.segment.make_persistent()
        file.segment.finish()

    def _new_handle(self, identity: Identity, attributes: Settings) -> ResourceHandle:
        return ResourceHandle(os.uname().nodename, *identity, self._type_hash, self._type_name)

    def _check_agreement(self, attributes: Settings) -> None:
        if self._spec.kind != self._kind:
            conflict = f"is a {self._spec.kind}, not a {self._kind}"
        elif differences := self._differences(attributes):
            conflict = "has " + " and ".join(
                f"{key}={_brief(live)} (not {_brief(given)})"
                for key, (live, given) in differences.items()
            )
        else:
            return
        raise InvalidArgumentError(
            f"{self._label}: the live resource of that name {conflict}; give the same arguments, "
            f'use another name, or pass if_exists="replace"'
        )

    def _join(self, attachment: Attachment, file: SegmentFile, *, create: bool) -> None:
        """An attacher does this after the gate, since binding may be slow while others wait."""
        try:
            self._bind(file.segment, create=create)
            if attachment.is_first and not create:
                # A timeout means that a call which outlasted its `detach()` is still at work.
                with contextlib.suppress(DeadlineExceededError):
                    self._audit()
            self._settle()
        except BaseException:
            if create:
                file.unlink()  # We hold the gate, which release() would otherwise wait for.
            attachment.release()
            raise
        self.created, self._file, self._attachment = create, file, attachment
        attachment.when_last = self._farewell()

    def _farewell(self) -> Callable[[], None] | None:
        """What to call if the resource ends as this object leaves. It must not refer to `self`."""
        return None


class _Gone:
    """Takes the place of the memory of a resource that has left, so that calls need no check."""

    def __init__(self, error: type[Exception], message: str) -> None:
        self.error, self.message = error, message

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("__"):
            raise AttributeError(name)
        raise self.error(self.message)


def _unpickle(cls: type[Resource], handle: bytes) -> Resource:
    return attach_by_handle(ResourceHandle.parse(handle), "", 0, cls)


def attach_by_handle(
    handle: ResourceHandle, container: str, timeout: float | None, cls: type[Resource] | None
) -> Resource:
    identity = Identity.existing(handle.container or container, handle.name)
    label = identity.label("resource")
    deadline = deadline_after(timeout, label)
    for _ in polling(deadline):
        try:
            file = SegmentFile(identity.file_name, label, create=False)
        except FileNotFoundError:
            continue
        if file.segment.is_live() and (
            attachment := _hold(file, deadline_after(None, label) if cls else deadline)
        ):
            try:
                return _attach_to_live(attachment, file, identity, handle, cls)
            except BaseException:
                attachment.release()
                raise
    origin = f" (its handle was made on host {handle.device!r})" if handle.device else ""
    raise NotFoundError(
        f"there is no {label} on host {os.uname().nodename!r}{origin}; a resource lasts only "
        f"while a process is attached, unless persist=True, and timeout= waits for one to appear"
    )


def _hold(file: SegmentFile, deadline: int) -> Attachment | None:
    with file.gate(deadline):
        return Attachment(file) if file.is_linked() and file.segment.is_resource() else None


def _attach_to_live(
    attachment: Attachment,
    file: SegmentFile,
    identity: Identity,
    handle: ResourceHandle,
    cls: type[Resource] | None,
) -> Resource:
    spec = open_spec(file)
    label = file.segment.label = identity.label(spec.kind)
    if handle.hash_code not in (0, spec.handle.hash_code):
        raise InvalidArgumentError(
            f"{label} is not the kind of resource that the handle is for "
            f"({handle.maybe_type_name}); attach by name to take it as it is"
        )
    resource = blank(spec.kind, label, cls)
    resource._spec = spec
    resource._join(attachment, file, create=False)
    return resource


def blank(kind: str, label: str, cls: type[Resource] | None = None) -> Resource:
    """An object of a kind, of the subclass `cls` if that suits, yet to be bound to a segment."""
    if kind not in _classes:
        raise FailedPreconditionError(f"{label} was made by a newer shmres; upgrade shmres")
    if cls is None or cls._kind != kind:
        cls = _classes[kind]
    resource = cls.__new__(cls)
    resource._label = label
    return resource


def open_spec(file: SegmentFile) -> Spec:
    spec = Spec.unpack(file.segment.read_spec(), file.segment.label)
    file.segment.open()
    return spec


def _brief(value: object) -> str:
    text = repr(value)
    return text if len(text) <= 400 else f"{text[:200]} ... {text[-200:]}"
