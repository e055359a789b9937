import json
import os
import pty
import re
import signal
import subprocess
import sys
import uuid
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner
from support import (
    DEADLINE,
    FORK,
    Child,
    hang,
    run_with_small_shm,
    segment_path,
    stopped_with_the_lock,
    until,
    until_stat,
)

import shmres
from shmres import FIFOQueue, HashTable, NotFoundError, Variable
from shmres.cli import doctor, main

COMMAND = [sys.executable, "-m", "shmres"]


def run(*arguments, code=0):
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result.stderr if code and result.stderr else result.stdout


def data(*arguments, code=0):
    return json.loads(run(*arguments, "--json", code=code))


def on_a_terminal(*arguments, interrupt_at=None, columns=200):
    """The exit code, and all that reached the screen."""
    screen, terminal = pty.openpty()
    environment = os.environ | {"TERM": "xterm", "COLUMNS": str(columns)}
    process = subprocess.Popen(
        [*COMMAND, *arguments],
        stdout=terminal,
        stderr=terminal,
        env=environment,
    )
    os.close(terminal)
    shown = b""
    with open(screen, "rb", buffering=0) as stream:
        try:
            while True:
                shown += stream.read(4096)
                if interrupt_at and interrupt_at in shown:
                    process.send_signal(signal.SIGINT)
                    interrupt_at = None
        except OSError:  # The other end has closed.
            return process.wait(DEADLINE), shown.decode()


def leave_stale(name):
    ready = FORK.Event()
    child = Child(lambda: (Variable(1, shared_name=name), ready.set(), hang()))
    assert ready.wait(DEADLINE)
    child.kill()


def test_ls_shows_kinds_fill_processes_and_state(container):
    queue = FIFOQueue(1000, int, (), shared_name="queue")
    queue.enqueue_many([1, 2, 3]), queue.dequeue()
    HashTable(int, int, shared_name="table", persist=True).initialize([1], [2])
    leave_stale("was")
    child = Child(hang)
    listings = {listing["name"]: listing for listing in data("ls", "-c", container)}
    assert listings["queue"]["pids"] == sorted([os.getpid(), child.pid])
    assert listings["queue"]["bytes"] == queue.stats()["bytes"]
    rows = [line.split()[1:] for line in run("ls").splitlines() if container in line]
    assert [row[:2] + row[4:] for row in rows] == [
        ["queue", "FIFOQueue", "2/1,000", "2", "live"],
        ["table", "HashTable", "1", "key", "0", "live,", "kept"],
        ["was", "Variable", "version", "1", "0", "stale"],
    ]


def test_a_narrow_screen_keeps_the_names(container):
    _queue = FIFOQueue(100_000, int, (), shared_name="training-images")
    for command in (["ls"], ["top", "-n", "1", "-d", "0.05"]):
        assert "training-images" in on_a_terminal(*command, "-c", container, columns=48)[1]


def test_inspect(container):
    _table = HashTable(str, "f4", np.nan, shared_name="t")
    assert data("inspect", "t")["attributes"]["default_value"] == "nan"
    assert ["key_dtype", "str"] in [line.split() for line in run("inspect", "t").splitlines()]
    assert f"try --container {container!r}" in run("inspect", "t", "-c", "wrong", code=1)


def test_a_private_name_can_be_given_as_a_message_shortens_it(tmp_path, container):
    variable = Variable(1, container=f"not {container}")
    (short,) = re.findall(r"'(_\w+\.\.\.)'", repr(variable))
    for name in (short, short.removesuffix("..."), variable.shared_name[:20]):
        assert data("inspect", name)["name"] == variable.shared_name
    assert "no resource" in run("inspect", short, "-c", container, code=1)
    assert "no resource" in run("rm", short[:4], code=1)
    assert data("save", tmp_path / "f", short)["resources"][0]["name"] == variable.shared_name
    assert data("rm", short, variable.shared_name[:20]) == {"removed": 1}
    with pytest.raises(NotFoundError):
        variable.read()


def test_a_short_name_that_fits_two_resources_is_refused(monkeypatch):
    monkeypatch.setattr(uuid, "uuid4", iter(uuid.UUID(int=n) for n in (1, 2)).__next__)
    variables = [Variable(1), Variable(2)]
    assert "2 names start with '_000000'" in run("rm", "_000000...", code=1)
    assert [variable.read() for variable in variables] == [1, 2]


def test_removing(container):
    variables = [Variable(1, shared_name=name, persist=True) for name in "abc"]
    assert "no resource 'misspelt'" in run("rm", "a", "misspelt", code=1)
    assert variables[0].read() == 1
    assert run("rm", "a") == "Removed 1 resource.\n"
    with pytest.raises(NotFoundError):
        variables[0].read()
    leave_stale("was")
    assert data("gc") == {"removed": 1}
    assert "it is empty" in run("reset", "", code=2)
    assert data("reset", container) == {"removed": 2}
    assert run("ls", "-c", container) == "There are no resources.\n"


@pytest.mark.parametrize("is_name_known", [True, False])
def test_an_unreadable_segment_is_listed_and_can_be_removed(is_name_known):
    Variable(1, shared_name="v", persist=True).detach()
    with segment_path("v").open("r+b") as file:
        file.seek(256)
        file.write(b"\xc1")
    (row,) = [line.split() for line in run("ls").splitlines() if "unreadable" in line]
    name = "v" if is_name_known else row[1]
    assert "damaged" in data("inspect", name)["problem"]
    run("rm", name)
    assert not segment_path("v").exists()


def test_save_and_restore_with_progress_bars(tmp_path, container):
    path = tmp_path / "job.ckpt"
    assert "no live resources" in run("save", path, code=1)
    with Variable(np.ones(10**6), shared_name="v"), Variable(2, shared_name="w"):
        assert [one["name"] for one in data("save", path, "w")["resources"]] == ["w"]
        code, shown = on_a_terminal("save", str(path))
        assert (code, "100%" in shown, "Saved 2 resources" in shown) == (0, True, True)
        assert "is live" in run("restore", path, code=1)
    code, shown = on_a_terminal("restore", str(path))
    assert (code, "100%" in shown) == (0, True)
    assert shmres.attach("v").read().sum() == 10**6
    path.write_bytes(path.read_bytes()[:-1])
    assert "is damaged" in run("restore", path, code=1)


@pytest.mark.parametrize("slow", ["producers", "consumers"])
def test_top_names_the_side_that_is_waited_for(container, slow):
    queue = FIFOQueue(10, int, (), shared_name="q")

    def repeat(call, is_slow):
        while True:
            call()
            sum(range(100_000 * is_slow))

    Child(repeat, lambda: queue.enqueue(1), slow == "producers")
    Child(repeat, queue.dequeue, slow == "consumers")
    until(lambda: queue.stats()["dequeued"] > 20)
    (activity,) = data("top", "-c", container, "-n", 1, "-d", 0.3)
    assert activity["bottleneck"] == slow
    assert min(activity["in_per_second"], activity["out_per_second"]) > 0
    assert slow in run("top", "-c", container, "-n", 1, "-d", 0.3)


def test_watching_keeps_nothing_alive(container):
    queue = FIFOQueue(10, int, (), shared_name="q")
    command = [*COMMAND, "top", "-c", container, "-d", "0.05", "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as watcher:
        assert json.loads(watcher.stdout.readline())[0]["pids"] == [os.getpid()]
        queue.detach()
        assert not segment_path("q").exists()
        until(lambda: json.loads(watcher.stdout.readline()) == [])
        watcher.stdout.close()  # as `head` does
        assert watcher.wait(DEADLINE) == 1


def test_looking_does_not_wait_for_a_stuck_process(container, tmp_path):
    queue = FIFOQueue(100_000, int, (), shared_name="q")
    stopped_with_the_lock(queue)
    Child(lambda: Variable(hang, shared_name="v"))
    until(lambda: segment_path("v").exists() and data("inspect", "v")["state"] == "creating")
    assert data("inspect", "q")["stats"]["size"] == 0
    assert len(data("top", "-c", container, "-n", 1, "-d", 0.05)) == 1
    assert "stopped inside a call" in run("save", tmp_path / "f", "q", "--timeout", 0, code=1)


def test_names_are_shown_as_text(container):
    names = ["[bold]a[/nothing] :smile:", "\x1b[2J\x1b]0;title\x07", "two\nlines\u202e"]
    escaped = [names[0], r"\x1b[2J\x1b]0;title\x07", r"two\nlines\u202e"]
    _queues = [FIFOQueue(1, {name: int}, shared_name=name) for name in names]
    assert {listing["name"] for listing in data("ls", "-c", container)} == set(names)
    outputs = [run("ls"), "".join(run("inspect", name) for name in names)]
    for arguments, interrupt_at in [(["ls"], None), (["top", "-d", "0.05"], b"Bottleneck")]:
        code, shown = on_a_terminal(*arguments, interrupt_at=interrupt_at)
        assert code == 0
        outputs.append(shown)
    for shown in outputs:
        assert all(text in shown for text in escaped)
        assert not any(name in shown for name in names[1:])


def test_a_waiting_consumer_with_no_producer_blames_the_producers(container):
    queue = FIFOQueue(10, int, ())
    assert data("top", "-c", container, "-n", 1, "-d", 0.05)[0]["bottleneck"] == "idle"
    Child(queue.dequeue)
    until_stat(queue, "dequeues_pending", 1)
    assert data("top", "-c", container, "-n", 1, "-d", 0.3)[0]["bottleneck"] == "producers"


def test_doctor_gives_remedies():
    result = run_with_small_shm("""
        import os, subprocess, sys
        if not os.fork():
            variable = shmres.Variable(np.ones(15 << 20, "u1"))
            os._exit(0)
        os.wait()
        assert subprocess.call([sys.executable, "-m", "shmres", "doctor", "--json"]) == 1
    """)
    findings = {finding["check"]: finding for finding in json.loads(result.stdout)}
    assert "--shm-size" in findings["size"]["remedy"]
    assert "enough" not in findings["size"]["summary"]
    assert not findings["free space"]["ok"]
    assert findings["stale segments"]["remedy"] == "shmres gc"


def test_doctor_flags_dockers_default_and_says_what_it_is_enough_for():
    source = """
        import subprocess, sys
        assert subprocess.call([sys.executable, "-m", "shmres", "doctor", "--json"]) == 1
    """
    size = json.loads(run_with_small_shm(source, megabytes=64).stdout)[0]
    assert "enough if you only switch the DataLoader" in size["summary"]
    assert "--shm-size" in size["remedy"]


def machine(root, files):
    for name, text in files.items():
        Path(root, name).parent.mkdir(parents=True, exist_ok=True)
        Path(root, name).write_text(text)
    return root


@pytest.mark.parametrize(
    ("cgroup", "folder", "name", "unlimited"),
    [
        ("0::/job/step\n", "", "memory.max", "max\n"),
        ("5:cpu:/\n4:memory:/job/step\n", "memory", "memory.limit_in_bytes", f"{2**63 - 4096}\n"),
    ],
)
def test_doctor_finds_the_limit_of_any_cgroup_above(tmp_path, cgroup, folder, name, unlimited):
    job = f"sys/fs/cgroup/{folder}/job"
    machine(tmp_path, {"proc/self/cgroup": cgroup, f"{job}/step/{name}": unlimited})
    assert "none" in doctor.memory_limit(tmp_path, 10**10).summary
    machine(tmp_path, {f"{job}/{name}": "2000000000\n"})
    assert "2.0 GB" in doctor.memory_limit(tmp_path, 10**10).summary
    assert "OOM" in doctor.memory_limit(tmp_path, 10**10).remedy
    assert doctor.memory_limit(tmp_path, 10**9).remedy is None


def test_doctor_reads_remove_ipc_as_logind_does(tmp_path):
    def is_at_risk(files, uid=1000):
        return bool(doctor.remove_ipc(machine(tmp_path, files), uid).remedy)

    assert not is_at_risk({})
    assert is_at_risk({"run/systemd/seats/seat0": "", "etc/systemd/logind.conf": "#RemoveIPC=no"})
    assert not is_at_risk({}, uid=0)
    assert not is_at_risk({"etc/systemd/logind.conf": "[Login]\r\n  RemoveIPC = No\r\n"})
    assert is_at_risk({"usr/lib/systemd/logind.conf.d/9.conf": "[Login]\nRemoveIPC=yes\n"})
    assert not is_at_risk({"etc/systemd/logind.conf.d/9.conf": ""})


def test_saving_replaces_only_a_checkpoint_or_an_empty_file_unless_forced(tmp_path):
    path = tmp_path / "data.bin"
    with Variable(1, shared_name="v"):
        path.write_bytes(b"precious")
        assert "--force" in run("save", path, "v", code=1)
        assert path.read_bytes() == b"precious"
        run("save", path, "v", "--force")
        run("save", path, "v")
        path.write_bytes(b"")
        run("save", path, "v")
    assert shmres.restore(path)["v"].read() == 1
