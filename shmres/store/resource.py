"""The base class of all resources: create-or-attach, lifetime and pickling."""

import contextlib
import copy
import os
from collections.abc import Callable
from typing import Any, ClassVar, Literal, NamedTuple, NoReturn, Self

from shmres._core.base import receipts
from shmres._core.base.segment import Segment
from shmres._core.base.waiting import deadline_after
from shmres.errors import (
    AlreadyExistsError,
    DeadlineExceededError,
    FailedPreconditionError,
    InvalidArgumentError,
    NotFoundError,
)
from shmres.store import arguments, bell, sending
from shmres.store.attaching import attach_by_handle, migrate_if_older, read_spec
from shmres.store.attachment import Attachment, release_all_at_exit
from shmres.store.handle import ResourceHandle
from shmres.store.identity import Identity
from shmres.store.kind import Kind
from shmres.store.presence import C, presence_in
from shmres.store.segment_file import SegmentFile, open_or_create
from shmres.store.spec import Settings, Spec

IfExists = Literal["attach", "error", "replace"]


class Resource(sending.Sendable):
    """State in shared memory, which any process of this user reaches by container and name.

    >>> first = shmres.FIFOQueue(8, shared_name="jobs")
    >>> second = shmres.FIFOQueue(8, shared_name="jobs")  # here, or in any other process
    >>> first.created, second.created
    (True, False)

    Every constructor takes these keywords:

    - `container`: a group of names. Empty means `$SHMRES_CONTAINER`, or else `localhost`.
    - `shared_name`: empty makes a private name, to be shared by handle, pickle or fork.
    - `persist`: keep the resource until `destroy()`, even when no process is attached.
    - `if_exists`: `"attach"` to a live resource of that name, raise an `"error"`, or `"replace"`.
    - `timeout`: the seconds to wait while another process is creating it.
    """

    _kind: ClassVar[Kind[Any]]

    _core: Any
    _spec: Spec
    _label: str
    _file: SegmentFile
    _attachment: Attachment
    _leave_presence: Callable[[], None] | None = None

    created: bool
    """Whether the call that made this object created the resource, rather than attaching."""

    @property
    def handle(self) -> ResourceHandle:
        """What `attach` takes to reach this resource. It keeps nothing alive."""
        return self._spec.handle

    @property
    def container(self) -> str:
        """The group of names that it is in, with the default filled in."""
        return self.handle.container

    @property
    def shared_name(self) -> str:
        """Its name in the container: the one given, or else a private one that starts with `_`."""
        return self.handle.name

    def stats(self) -> dict[str, Any]:
        """A plain dict that describes the resource now. `bytes` is its share of /dev/shm."""
        self._file.segment.check_usable()
        return {
            "kind": self._kind.name,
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
        self._attachment.release()

    def destroy(self, *, timeout: float | None = None) -> None:
        """End the resource now. Every other holder and waiter gets `NotFoundError`."""
        if not (isinstance(self._file, _Gone) and self._file.error is NotFoundError):
            with self._file.gate(deadline_after(timeout, self._label)):
                self._file.destroy()
            self._leave(NotFoundError, "was destroyed")
        self._attachment.release()

    def _leave(self, error: type[Exception], reason: str) -> None:
        if self._leave_presence:
            self._leave_presence()
            self._leave_presence = None
        self._file.segment.detached = True
        gone: Any = _Gone(error, f"{self._label} {reason}")
        self._core = self._file = gone

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.detach()

    def __reduce__(self) -> tuple[Any, ...]:
        sender = sending.send(self, self._attachment)
        return _unpickle, (type(self), self.handle.serialize(), sender)

    def __copy__(self) -> Self:
        """Another attachment to the same resource."""
        twin: Self = copy.copy(_Reduced(sending.Post(None).reduce(self)))  # type: ignore[assignment]
        return twin

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return copy.copy(self)

    def __repr__(self) -> str:
        return f"<{self._label}>" if hasattr(self, "_label") else super().__repr__()

    # What a kind's class overrides. The rest is in its `Kind`.

    def _plan(self, attributes: Settings) -> Settings:
        """Work out the spec's details. Only the creator is asked."""
        return {}

    def _bind(self, segment: Segment, *, create: bool) -> None:
        """Set `_core` from `_spec`, laying out the segment first if `create`."""
        raise NotImplementedError

    def _audit(self) -> None:
        """Check a persistent segment that lay unattended, so that damage cannot crash us."""
        self._core.check(0, distrust=True)

    def _finish_constructor(self) -> None:
        """What is left of a constructor's work once `_core` can be trusted."""

    def _differences(self, attributes: Settings) -> Settings:
        """The attributes that forbid attaching, each with its live and its given value."""
        live = self._spec.attributes
        return {key: (live[key], given) for key, given in attributes.items() if live[key] != given}

    def _on_last_detach(self) -> Callable[[], None] | None:
        """What to call if the resource ends as this object leaves. It must not refer to `self`."""
        return None

    # Opening.

    def _claims_of_process(self, make: Callable[[], C]) -> C:
        """For `_bind`: what all of this process's objects share. The first of them makes it."""
        if not hasattr(self, "_attachment") or self._attachment.file is None:  # an onlooker
            return make()
        presence = presence_in(self._attachment.file, make)
        self._leave_presence = presence.add(self, self._attachment)
        return presence.claims

    def _identify(self, container: str, shared_name: str) -> Identity:
        """A constructor's first step, so that messages about its arguments can name it."""
        identity = Identity.declared(container, shared_name)
        self._label = identity.label(self._kind.name)
        return identity

    def _open(
        self,
        identity: Identity,
        attributes: Settings,
        persist: bool,
        if_exists: IfExists,
        timeout: float | None,
        details: Settings | None = None,
    ) -> None:
        """A constructor's last step: create the resource, or attach to it."""
        if if_exists not in ("attach", "error", "replace"):
            raise InvalidArgumentError(
                'if_exists must be "attach", "error" or "replace", '
                f"not {if_exists!r} [{self._label}]"
            )
        persist = arguments.boolean(self._label, "persist", persist)
        deadline = deadline_after(timeout, self._label)
        # Planned early, so that bad arguments do not cost the resource that was to be replaced.
        details = self._plan(attributes) if if_exists == "replace" else details
        release_all_at_exit()
        while True:
            file = open_or_create(identity.file_name, self._label)
            try:
                with file.gate(deadline):
                    if not file.is_current(replace=if_exists == "replace"):
                        continue
                    if create := file.is_empty():
                        details = self._plan(attributes) if details is None else details
                        self._begin_creating(file, identity, attributes, details)
                        self._finish_creating(persist)
                    else:
                        self._check_agreement(file, attributes, if_exists)
                        if migrate_if_older(file, self._kind, self._spec):
                            continue
                        self._hold(file)
                if create:
                    bell.ring(file.name)
                else:
                    self._join(file, create=False)
                    if persist:
                        file.segment.make_persistent()
                return
            except BaseException:
                self._abandon(file)
                raise

    def _begin_creating(
        self, file: SegmentFile, identity: Identity, attributes: Settings, details: Settings
    ) -> None:
        """Lay out an empty file, under its gate. Nobody else can reach it until it is finished."""
        kind = self._kind
        self._spec = Spec(kind.name, self._new_handle(identity, attributes), attributes, details)
        file.segment.begin(self._spec.pack(), kind.version)
        self._attachment = Attachment(file)
        self._join(file, create=True)

    def _finish_creating(self, persist: bool) -> None:
        if persist:
            self._file.segment.make_persistent()
        self._file.segment.finish()

    def _hold(self, file: SegmentFile) -> None:
        """Keep a live segment alive. The gate is held."""
        file.segment.open(self._kind.versions)
        self._attachment = Attachment(file)

    def _join(self, file: SegmentFile, *, create: bool) -> None:
        """An attacher does this after the gate, since binding may be slow while others wait."""
        self._bind(file.segment, create=create)
        if self._attachment.is_first and not create:
            self._audit_unless_busy(file.segment)
        self._finish_constructor()
        self.created, self._file = create, file
        self._attachment.on_last_detach = self._on_last_detach()

    def _audit_unless_busy(self, segment: Segment) -> None:
        """It is busy if a call that outlasted its `detach()` is still at work."""
        for _ in range(2):
            with contextlib.suppress(DeadlineExceededError):
                self._audit()
                return
            segment.take_new_id()  # Damage may have left a lock in the name of the old one.

    def _abandon(self, file: SegmentFile) -> None:
        """After a failure to open, once the gate is free: leave, and remove what is unfinished."""
        if hasattr(self, "_attachment"):
            self._attachment.on_last_detach = None
            self._attachment.release()
        if not file.segment.is_gate_held():
            file.remove_if_stale(grace=0)
            bell.ring(file.name)

    def _new_handle(self, identity: Identity, attributes: Settings) -> ResourceHandle:
        kind = self._kind
        return ResourceHandle(os.uname().nodename, *identity, kind.type_hash, kind.type_name)

    def _check_agreement(
        self, file: SegmentFile, attributes: Settings, if_exists: IfExists
    ) -> None:
        """Set `_spec` from a live segment, unless that is not what the constructor asked for."""
        if if_exists == "error":
            raise AlreadyExistsError(
                f'{self._label} already exists; use another name, or if_exists="attach" or '
                f'"replace"'
            )
        live_kind = Spec.unpack(file.segment.read_spec(), self._label).kind
        if live_kind != self._kind.name:
            conflict = f"is a {live_kind}, not a {self._kind.name}"
        else:
            _, self._spec = read_spec(file)
            if not (differences := self._differences(attributes)):
                return
            conflict = "has " + " and ".join(
                f"{key}={_brief(live)} (not {_brief(given)})"
                for key, (live, given) in differences.items()
            )
        raise InvalidArgumentError(
            f"the live resource of that name {conflict}; give the same arguments, "
            f'use another name, or pass if_exists="replace" [{self._label}]'
        )


class _Gone:
    """Takes the place of the memory of a resource that has left, so that calls need no check."""

    def __init__(self, error: type[Exception], message: str) -> None:
        self.error, self.message = error, message

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("__"):
            raise AttributeError(name)
        raise self.error(self.message)


class _Reduced(NamedTuple):
    parts: tuple[Any, ...]

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return self.parts


def _unpickle(cls: type[Resource], handle: bytes, sender: int = 0) -> Resource:
    resource = attach_by_handle(ResourceHandle.parse(handle), "", 0, cls)
    if sender:
        receipts.give(resource._file.segment, sender)
    return resource


def _brief(value: object) -> str:
    text = repr(value)
    return text if len(text) <= 400 else f"{text[:200]} ... {text[-200:]}"
