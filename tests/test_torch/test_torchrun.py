"""Three ranks under torchrun, on one node and on two. The two jobs run at the same time."""

import collections
import json
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from loader_sources import number_files

pytest.importorskip("torch", reason="needs PyTorch: make test TORCH=torch==2.13.0")
pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("torchrun")]

ROOT = Path(__file__).parents[2]
PATH = os.pathsep.join([str(ROOT / "tests"), *filter(None, [os.environ.get("PYTHONPATH")])])
LENGTH = 10_007
LAYOUTS = {"one node": [3], "two nodes": [2, 1]}
ROUTES = ["dataset shuffled", "reader", "pool", "iterable"]
# torchrun's store would listen on every interface, but it shares one that its process already has.
FIRST_TORCHRUN = """
import socket, sys
from torch.distributed import TCPStore, run
port = int(next(word for word in sys.argv if "--master-port" in word).partition("=")[2])
listener = socket.create_server(("127.0.0.1", port)).detach()
store = TCPStore("127.0.0.1", port, is_master=True, multi_tenant=True, master_listen_fd=listener)
run.main()
"""


def launch(layout, *program):
    """One launcher for each node."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    return [
        subprocess.Popen(
            [
                sys.executable,
                *(("-m", "torch.distributed.run") if node else ("-c", FIRST_TORCHRUN)),
                f"--nnodes={len(layout)}",
                *(f"--node-rank={node}", f"--nproc-per-node={ranks}"),
                *("--master-addr=127.0.0.1", f"--master-port={port}", *program),
            ],
            env=os.environ
            | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "PYTHONPATH": PATH},
            stdout=subprocess.PIPE,
            text=True,
        )
        for node, ranks in enumerate(layout)
    ]


def finish(launchers):
    try:
        output = "".join(launcher.communicate(timeout=100)[0] for launcher in launchers)
    finally:
        for launcher in launchers:
            launcher.send_signal(signal.SIGTERM)  # It ends its ranks in turn.
            launcher.communicate()
    assert [launcher.returncode for launcher in launchers] == [0] * len(launchers)
    return output


@pytest.fixture(scope="module")
def jobs(tmp_path_factory):
    folders = {name: tmp_path_factory.mktemp("job") for name in LAYOUTS}
    launchers = []
    for name, folder in folders.items():
        number_files(folder, LENGTH).detach()
        launchers += launch(LAYOUTS[name], Path(__file__).with_name("torchrun_job.py"), folder)
    finish(launchers)
    return {name: json.loads((folders[name] / "results.json").read_text()) for name in LAYOUTS}


@pytest.mark.parametrize("remainder", ["repeat", "drop", "uneven"])
@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_shares_and_steps(jobs, layout, route, remainder):
    ranks = [rank[f"{route} {remainder}"] for rank in jobs[layout]]
    counts = collections.Counter(n for rank in ranks for batch in rank["batches"] for n in batch)
    if remainder == "uneven":
        assert counts == collections.Counter(range(LENGTH))
        return
    assert {(len(rank["batches"]), rank["length"]) for rank in ranks} == {(105, 105)}
    if route == "iterable":  # Its shares are not known ahead, so they may be off by a little.
        assert len(counts) >= LENGTH - 4
    elif remainder == "repeat":
        assert (len(counts), counts.total()) == (LENGTH, LENGTH + 1)
    else:
        assert len(counts) == counts.total() == LENGTH - 2


def test_the_ranks_of_a_node_draw_from_the_workers_of_all(jobs):
    for rank in jobs["one node"]:
        workers = {n % 6 for batch in rank["iterable repeat"]["batches"] for n in batch}
        assert workers == set(range(6))
    last = jobs["two nodes"][2]["iterable repeat"]["batches"]
    assert {n % 6 for batch in last for n in batch} == {4, 5}


@pytest.mark.parametrize("route", ROUTES[:3])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_all_ranks_resume(jobs, layout, route):
    ranks = [rank[f"{route} resumed"] for rank in jobs[layout]]
    assert ranks[0]["state"] == ranks[1]["state"] == ranks[2]["state"]
    assert sorted(n for rank in ranks for n in rank["seen"]) == list(range(LENGTH))
