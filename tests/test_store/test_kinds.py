"""A kind that is defined only here gets all that the store and the tools do, and can evolve."""

import json
import os
import pickle
import re
from pathlib import Path

import pytest
from click.testing import CliRunner

import shmres
from shmres import FailedPreconditionError, InvalidArgumentError, Resource
from shmres.cli import main
from shmres.store import kind as kinds
from shmres.store.kind import Kind
from shmres.store.line import Line

BODY = 8192  # past the spec


class TallyKind(Kind):
    required = ("unit",)
    holds_data = True

    def save(self, resource, sink, timeout):
        return {"count": resource.count}

    def check_saved(self, resource, attributes, state):
        return attributes, {}

    def load(self, resource, source, state):
        resource.count = state["count"]

    def line(self, reading):
        fill = f"{reading.stats['count']} {reading.attributes['unit']}"
        return Line(fill, 0.5, reading.rate("count"), None, "shepherd", "all [b]is well")

    def readable(self, attributes):
        return attributes | {"unit": attributes["unit"].decode()}


class KindWithAnOption(TallyKind):
    defaults = {"step": 1}  # noqa: RUF012


class KindWithANewBody(TallyKind):
    version = 2

    def migrate(self, file, spec):
        """Into tens, to show that it ran once. A real one would survive a kill in between."""
        count = int(os.pread(file.segment.fd, 8, BODY))
        os.pwrite(file.segment.fd, b"%8d" % (10 * count), BODY)
        os.pwrite(file.segment.fd, (2).to_bytes(4, "little"), 8)


class KindWithNoData(Kind):
    required = ("unit",)


@pytest.fixture(autouse=True)
def _forget_kinds(monkeypatch, tmp_path):
    monkeypatch.setattr(kinds, "_kinds", dict(kinds._kinds))
    monkeypatch.chdir(tmp_path)
    yield
    defined = {name: kind for name, kind in kinds._kinds.items() if name != "Tally"}
    monkeypatch.undo()
    kinds._kinds.update(defined)  # those that were first imported during the test


def release_with(kind_class):
    """The class Tally, as a release with this Kind would have it."""

    class Tally(Resource):
        def __init__(self, name, **options):
            identity = self._identify("", name)
            attributes = {"unit": b"sheep", **kind_class.defaults, **options}
            self._open(identity, attributes, True, "attach", None)

        @property
        def count(self):
            return int(os.pread(self._core.fd, 8, BODY))

        @count.setter
        def count(self, count):
            os.pwrite(self._core.fd, b"%8d" % count, BODY)

        def stats(self):
            return super().stats() | {"count": self.count}

        def _bind(self, segment, *, create):
            self._core = segment
            if create:
                self.count = 0

        def _audit(self):
            pass

    kind_class.define(Tally)
    return Tally


def run(command):
    result = CliRunner().invoke(main, command.split(), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.output


def test_a_new_kind_needs_no_edit_to_checkpoints_or_the_command_line():
    tally_class = release_with(TallyKind)
    tally_class("t").count = 7
    run("save file"), run("rm t"), run("restore file")
    assert (type(shmres.attach("t")), shmres.attach("t").count) == (tally_class, 7)
    assert re.search(r"t +Tally .* 7 sheep", run("ls"))
    assert re.search(r"(?s)7 sheep.*shepherd.*t: all \[b\]is well", run("top -n 1 -d 0.05"))
    [shown] = json.loads(run("top -n 1 -d 0.05 --json"))
    assert (shown["in_per_second"], shown["out_per_second"]) == (0, None)
    assert (shown["detail"], shown["attributes"]) == ("all [b]is well", {"unit": "sheep"})


def test_a_new_option_leaves_old_segments_and_checkpoints_readable():
    with release_with(TallyKind)("t") as old:
        old.count = 7
        shmres.save("file", [old])
    newer = release_with(KindWithAnOption)
    assert newer("t").count == shmres.attach("t").count == 7
    with pytest.raises(InvalidArgumentError, match=r"step=1 \(not 2\)"):
        newer("t", step=2)
    assert shmres.restore("file", container="other")["t"].count == 7
    assert json.loads(run("inspect t --json"))["attributes"] == {"unit": "sheep", "step": 1}


@pytest.mark.parametrize("by_constructor", [True, False])
def test_an_older_body_is_migrated_once_nobody_is_attached(by_constructor):
    old = release_with(TallyKind)("t")
    old.count = 7
    newer = release_with(KindWithANewBody)
    reach = newer if by_constructor else shmres.attach
    with pytest.raises(FailedPreconditionError, match="in use by an older release"):
        reach("t")
    assert (old.count, "Tally" in run("ls")) == (7, True)
    old.detach()
    assert reach("t").count == reach("t").count == 70
    release_with(TallyKind)
    with pytest.raises(FailedPreconditionError, match=r"layout 2.*upgrade"):
        shmres.attach("t")


def test_a_kind_with_no_data_is_refused_by_name_and_skipped_in_a_container():
    tally, variable = release_with(KindWithNoData)("t", unit="sheep"), shmres.Variable(1)
    with pytest.raises(InvalidArgumentError, match=r"Tally 't'.*no data to save"):
        shmres.save("file", [variable, tally])
    assert not os.listdir()
    saved = json.loads(run("save file --json"))["resources"]
    assert [one["name"] for one in saved] == [variable.shared_name]


def test_pickles_made_by_the_first_release_resolve(monkeypatch):
    monkeypatch.setenv("SHMRES_CONTAINER", "saved")
    Path("records").write_bytes(b"ab")
    live = [
        shmres.FIFOQueue(1, int, shared_name="fifo"),
        shmres.RandomShuffleQueue(1, 0, int, shared_name="shuffle"),
        shmres.HashTable(int, int, shared_name="static"),
        shmres.MutableHashTable(int, int, shared_name="mutable"),
        shmres.FixedLengthRecordReader("records", 1, shared_name="reader"),
        shmres.Variable(5, shared_name="variable"),
    ]
    data = (Path(__file__).parent.parent / "saved" / "pickles_1.pickle").read_bytes()
    *resources, snapshot, handle, records, error = pickle.loads(data)
    assert [(type(one), one.handle) for one in resources] == [
        (type(one), one.handle) for one in live
    ]
    assert (type(snapshot), snapshot) == (shmres.Snapshot, (5, 1))
    assert shmres.attach(handle).handle.dtypes_and_shapes == handle.dtypes_and_shapes
    assert (type(records), records.values.tobytes()) == (shmres.Records, b"ab")
    assert type(error) is shmres.OutOfRangeError


def test_messages_lead_with_the_cause_and_shorten_private_names():
    queue = shmres.FIFOQueue(1, "int8", ())
    with pytest.raises(InvalidArgumentError) as caught:
        queue.enqueue([1, 2])
    label = f"FIFOQueue '{queue.shared_name[:7]}...', component 0"
    assert str(caught.value) == f"expected shape (), got shape (2,) [{label}]"


def test_an_option_of_a_newer_release_is_refused():
    shmres.save("newer", [release_with(KindWithAnOption)("newer", step=2)])
    release_with(TallyKind)
    for call in (shmres.attach, shmres.restore):
        with pytest.raises(FailedPreconditionError, match="option 'step' of a newer shmres"):
            call("newer")
