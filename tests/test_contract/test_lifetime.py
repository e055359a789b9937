"""Every kind reaches other processes, lives and ends in the same way."""

import os
import pickle
from multiprocessing.reduction import ForkingPickler
from pathlib import Path

import pytest
from support import DEADLINE, FORK, START_METHODS, Child, segment_paths, stuck

import shmres
from shmres import FailedPreconditionError, NotFoundError
from test_contract.kinds import attached


def pass_on(kind, source, target):
    kind.mark(target, kind.mark_of(source) + 1)


@pytest.mark.parametrize("method", START_METHODS)
def test_it_reaches_a_child_even_if_the_sender_drops_it(kind, method):
    source, target = kind.make(""), kind.make("")
    kind.mark(source, 7)
    child = Child(pass_on, kind, source, target, method=method)
    del source
    child.result()
    assert kind.mark_of(target) == 8


def test_a_pickle_for_another_process_refers_to_it_and_holds_no_copy(kind):
    resource = kind.make()
    pickled = ForkingPickler.dumps(resource)
    kind.mark(resource, 7)
    copy = pickle.loads(pickled)
    assert (type(copy), copy.handle, kind.mark_of(copy)) == (kind.cls, resource.handle, 7)
    resource.destroy()
    with pytest.raises(NotFoundError, match="'it'"):
        pickle.loads(pickled)


def test_it_outlives_its_creator_and_ends_with_its_last_holder(kind):
    marked, joined = FORK.Event(), FORK.Event()

    def create():
        resource = kind.make()
        kind.mark(resource, 7), marked.set(), joined.wait(DEADLINE)

    creator = Child(create)
    assert marked.wait(DEADLINE)
    with attached(shmres.attach("it")):
        joined.set(), creator.result()
        assert kind.mark_of(shmres.attach("it")) == 7
    assert segment_paths() == []


def test_a_forked_child_keeps_it_alive_and_removes_it_last(kind):
    resource, done = kind.make(), FORK.Event()
    kind.mark(resource, 7)
    child = Child(done.wait, DEADLINE)
    resource.detach()
    assert kind.mark_of(shmres.attach("it")) == 7
    done.set(), child.result()
    assert segment_paths() == []


def test_what_only_the_dead_held_is_made_anew(kind):
    stuck(lambda stay: (held := kind.make(), kind.mark(held, 7), stay())).kill()
    assert (len(segment_paths()), shmres.list_resources()) == (1, [])
    with pytest.raises(NotFoundError):
        shmres.attach("it")
    resource = kind.make()
    assert (resource.created, kind.mark_of(resource)) == (True, 0)


@pytest.mark.parametrize("asker", ["creator", "attacher"])
def test_persist_lasts_until_destroy(kind, asker):
    def leave():
        resource = kind.make(persist=asker == "creator")
        kind.make(persist=asker == "attacher").detach()
        kind.mark(resource, 7)

    Child(leave).result()
    assert shmres.gc() == 0
    resource = kind.make()
    assert (kind.mark_of(resource), resource.stats()["persist"]) == (7, True)
    resource.destroy()
    assert segment_paths() == []


@pytest.mark.parametrize(
    ("end", "error"),
    [
        (lambda resource: resource.detach(), FailedPreconditionError),
        (lambda resource: resource.destroy(), NotFoundError),
        (lambda resource: Child(resource.destroy).result(), NotFoundError),
        (lambda resource: shmres.reset(resource.container), NotFoundError),
    ],
    ids=["detach", "destroy", "destroy elsewhere", "reset"],
)
def test_later_calls_learn_that_it_has_ended(kind, end, error):
    resource = kind.make()
    end(resource)
    for call in (resource.stats, lambda: kind.mark(resource, 7), lambda: kind.mark_of(resource)):
        with pytest.raises(error, match="'it'"):
            call()
    assert segment_paths() == []
    resource.detach()
    assert kind.make().created


def test_detaching_leaves_it_to_the_others_and_gives_back_descriptors_and_mappings(kind):
    def usage():
        maps = Path("/proc/self/maps").read_text()
        return len(os.listdir("/proc/self/fd")), maps.count(str(path))

    resource = kind.make()
    kind.mark(resource, 7), kind.mark_of(resource)
    (path,) = segment_paths()
    descriptors, mappings = usage()
    others = [kind.make() for _ in range(20)]
    assert [kind.mark_of(other) for other in others] == [7] * 20
    assert usage()[1] > mappings
    for other in others:
        other.detach()
    assert (usage()[0] <= descriptors, usage()[1] <= mappings) == (True, True)
    assert kind.mark_of(resource) == 7


def test_memory_that_is_used_again_shows_nothing_of_its_past(kind):
    Child(kind.churn).result()  # A damaged structure may loop for ever.
