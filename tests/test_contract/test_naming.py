"""Every kind is named, created and found in the same way."""

import inspect
import os

import pytest
from support import DEADLINE, FORK, Child, segment_paths, started

import shmres
from shmres import AlreadyExistsError, InvalidArgumentError, NotFoundError
from test_contract.kinds import KINDS, attached


def test_every_public_kind_is_under_contract():
    public = [getattr(shmres, name) for name in shmres.__all__]
    classes = {cls for cls in public if inspect.isclass(cls) and issubclass(cls, shmres.Resource)}
    assert classes - {shmres.Resource} == {kind.cls for kind in KINDS}


def test_one_name_is_one_resource(kind, container):
    first, second = kind.make(), kind.make()
    assert (first.created, second.created, kind.mark_of(second)) == (True, False, 0)
    kind.mark(first, 7)
    assert (kind.mark_of(second), kind.mark_of(kind.make())) == (7, 7)
    assert (second.container, second.shared_name) == (container, "it")
    assert shmres.list_resources() == [first.handle] == [second.handle]


def test_attaching_by_name_or_handle_needs_no_attributes(kind):
    resource = kind.make()
    kind.mark(resource, 7)
    for way in ("it", resource.handle, shmres.ResourceHandle.parse(resource.handle.serialize())):
        found = shmres.attach(way)
        assert (type(found), found.created, found.handle) == (kind.cls, False, resource.handle)
        assert kind.mark_of(found) == 7


def test_attach_waits_for_the_resource(kind):
    with pytest.raises(NotFoundError, match="'it'"):
        shmres.attach("it", timeout=0.01)
    waiting = started(lambda: shmres.attach("it", timeout=DEADLINE))
    resource = kind.make()
    assert waiting.result(DEADLINE).handle == resource.handle


def test_any_text_is_a_name(kind):
    names = ["it", "It", "a/../b", "é 日本\n", "x" * 255, "\0"]
    assert all(resource.created for resource in [kind.make(name, persist=True) for name in names])
    assert [shmres.attach(name).shared_name for name in names] == names


def test_bad_names_are_refused(kind):
    for name in ["_mine", "é" * 128, "\ud800", 5, None]:
        with pytest.raises(InvalidArgumentError, match="shared_name"):
            kind.make(name)
    assert segment_paths() == []


@pytest.mark.parametrize("name", ["", shmres.ResourceHandle.ANONYMOUS_NAME])
def test_private_names_are_fresh(kind, name):
    first, second = kind.make(name), kind.make(name)
    kind.mark(first, 7)
    assert [kind.mark_of(shmres.attach(one.handle)) for one in (first, second)] == [7, 0]


def test_containers_keep_names_apart(kind, monkeypatch):
    here, there = kind.make(), kind.make(container="localhost")
    kind.mark(there, 7)
    assert (kind.mark_of(here), kind.mark_of(shmres.attach("it", container="localhost"))) == (0, 7)
    monkeypatch.delenv("SHMRES_CONTAINER")
    assert kind.make().handle == there.handle


def test_a_disagreement_shows_both_values_and_changes_nothing(kind_with_attributes):
    kind = kind_with_attributes
    resource, (key, other) = kind.make(), kind.disagreement
    kind.mark(resource, 7)
    with pytest.raises(InvalidArgumentError, match="'it'") as caught:
        kind.make(**{key: other}, persist=True)
    assert f"{key}={kind.arguments[key]!r} (not {other!r})" in str(caught.value)
    assert (kind.mark_of(resource), resource.stats()["persist"]) == (7, False)


def test_another_kind_cannot_take_the_name(kind):
    with attached(kind.make()):
        for other in KINDS:
            if other.cls is not kind.cls:
                message = f"is an? {kind.cls.__name__}, not an? {other.cls.__name__}"
                with pytest.raises(InvalidArgumentError, match=message):
                    other.make()


def test_a_handle_keeps_nothing_alive_and_fits_no_other_kind(kind):
    handle = kind.make().handle
    with pytest.raises(NotFoundError, match=f"made on host '{os.uname().nodename}'"):
        shmres.attach(handle)
    other = next(one for one in KINDS if one.make("").handle.hash_code != handle.hash_code)
    with attached(other.make()), pytest.raises(InvalidArgumentError, match="kind"):
        shmres.attach(handle)


def test_if_exists(kind):
    old, other = kind.make(if_exists="error"), dict(filter(None, [kind.disagreement]))
    kind.mark(old, 7)
    with pytest.raises(AlreadyExistsError, match="'it'"):
        kind.make(if_exists="error")
    with pytest.raises(InvalidArgumentError, match="if_exists"):
        kind.make(if_exists="overwrite")
    for key in other:
        with pytest.raises(InvalidArgumentError):
            kind.make(**{key: object()}, if_exists="replace")
    assert kind.mark_of(old) == 7
    new = kind.make(**other, if_exists="replace")
    with pytest.raises(NotFoundError):
        kind.mark_of(old)
    old.destroy()
    assert (new.created, kind.mark_of(kind.make(**other))) == (True, 0)
    assert shmres.list_resources() == [new.handle]


def test_of_racing_creators_one_creates(kind):
    barrier, one_at_a_time = FORK.Barrier(12), FORK.Lock()

    def race():
        barrier.wait(DEADLINE)
        resource = kind.make()
        if resource.created:
            kind.mark(resource, 7)
        barrier.wait(DEADLINE)
        with one_at_a_time:
            number = kind.mark_of(resource)
        return resource.created, number

    results = [child.result() for child in [Child(race) for _ in range(barrier.parties)]]
    assert sorted(results) == [(False, 7)] * 11 + [(True, 7)]
    assert segment_paths() == []
