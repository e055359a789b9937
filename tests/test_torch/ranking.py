"""Forked ranks that meet in a file."""

import datetime
import importlib
import os
import uuid
import warnings

from support import Child

from test_torch.comparing import torch

dist = torch.distributed


def on_ranks(nodes, folder, function, *arguments, backend="gloo", store_name=None):
    """What it returns on each. `nodes` has the node of each rank."""
    path = str(folder / f"store-{store_name or uuid.uuid4().hex}")

    def run(rank):
        os.environ.update(GLOO_SOCKET_IFNAME="lo", GROUP_RANK=str(nodes[rank]))
        warnings.filterwarnings("ignore", "Loader.*(is left out|another takes over)")
        if backend == "fake":  # which, like NCCL, is not gloo
            importlib.import_module("torch.testing._internal.distributed.fake_pg")
        store, limit = dist.FileStore(path, len(nodes)), datetime.timedelta(seconds=20)
        dist.init_process_group(backend, None, limit, len(nodes), rank, store)
        result = function(*arguments)
        store.set(f"done {rank}", "")
        store.wait([f"done {one}" for one in range(len(nodes))])
        return result

    return [child.result() for child in [Child(run, rank) for rank in range(len(nodes))]]
