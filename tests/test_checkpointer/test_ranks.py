"""DDP and FSDP2 on gloo."""

import os
import shutil
import signal

import pytest
from support import until

import shmres
from test_checkpointer.jobs import LENGTH, Checkpointer, dist, launch, nn, run, torch, train
from test_checkpointer.watching import steps_in, writers_of

pytestmark = pytest.mark.slow

ddp = nn.parallel.DistributedDataParallel


def plain(model):
    return model


def fsdp(model):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    return fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))


def unsynced_buffers(model):
    (model := ddp(model)).broadcast_buffers = False
    return model


def files_of(folder, step):
    paths = sorted((folder / f"step-{step}").iterdir())
    return [torch.load(path, weights_only=True) for path in paths]


@pytest.mark.parametrize(("wrap", "is_shared"), [(ddp, 1), (fsdp, 0), (unsynced_buffers, 0)])
def test_a_resumed_job_is_the_unbroken_one(folder, wrap, is_shared):
    run(2, folder, train, wrap, 3)
    first, second = files_of(folder, 3)
    assert list(first) == ["model", "optimizer", "scheduler", "loader"]
    assert list(second) == list(first)[2 * is_shared :]
    assert first["model"]["0.weight"].shape == (8 if wrap is fsdp else 15, 6)
    resumed, unbroken = (run(2, one, train, wrap, 8) for one in (folder, folder.with_name("other")))
    assert [rank["after"] for rank in resumed] == [rank["after"] for rank in unbroken]
    assert (steps_in(folder), len(resumed[0]["seen"])) == ([3, 8], 5 * 4)


@pytest.mark.parametrize(("ranks", "wrap"), [(3, ddp), (1, ddp), (1, plain)])
def test_a_ddp_job_goes_on_with_other_ranks(folder, ranks, wrap):
    earlier = run(2, folder, train, ddp, 3)
    later = run(ranks, folder, train, wrap, None)
    assert {rank["before"] for rank in later} == {earlier[0]["after"]}
    assert sorted(n for rank in earlier + later for n in rank["seen"]) == list(range(LENGTH))
    last = files_of(folder, step := steps_in(folder)[-1])
    assert [file["scheduler"]["last_epoch"] for file in last] == [step] * ranks
    assert last[0]["optimizer"]["state"][0]["step"] == step


def own_tally():
    return {"tally": {"rank": dist.get_rank()}}


@pytest.mark.parametrize(
    ("before", "ranks", "after", "extra", "message"),
    [
        (fsdp, 3, fsdp, dict, "'model' is split over the ranks"),
        (fsdp, 2, ddp, dict, "was split as .* and no tensor here is"),
        (ddp, 2, fsdp, dict, "was split in another way"),
        (ddp, 3, ddp, own_tally, "'tally' differs between the ranks"),
    ],
)
def test_what_no_longer_fits_is_refused_on_every_rank(folder, before, ranks, after, extra, message):
    run(2, folder, train, before, 1, extra)
    for child in launch(ranks, folder, train, after, 2, extra):
        with pytest.raises(shmres.InvalidArgumentError, match=f"{message}.*distributed.checkpoint"):
            child.result()


def restore(folder):
    with Checkpointer(folder, {"state": (state := {})}) as checkpoints:
        return checkpoints.restore(), state


@pytest.mark.parametrize("ahead", [0, 1])
def test_ranks_that_die_a_step_apart_go_on_from_the_common_one(folder, ahead):
    def save_and_die(folder):
        checkpoints = Checkpointer(folder, {"state": (state := {})})
        for step in range(1, 5 + (dist.get_rank() == ahead)):
            state["at"] = step, dist.get_rank()
            checkpoints.save(step, disk=False)
        os.kill(os.getpid(), signal.SIGKILL)

    for child in launch(2, folder, save_and_die):
        until(lambda child=child: child.process.exitcode == -signal.SIGKILL)
    assert run(2, folder, restore) == [(4, {"at": (4, rank)}) for rank in range(2)]
    assert (writers_of(folder), list(folder.glob(".shmres/*/*"))) == ([], [])


@pytest.mark.filterwarnings("ignore:.*in step 2, rank-1.pt (is missing|was saved as)")
@pytest.mark.parametrize(
    ("ranks", "stand_in"),
    [(1, None), (2, None), (3, None), (2, "step-1/rank-1.pt"), (2, "step-2/rank-0.pt")],
)
def test_all_pass_over_a_step_that_lacks_a_file(folder, ranks, stand_in):
    def save(folder):
        with Checkpointer(folder, {"state": (state := {})}) as checkpoints:
            for state["step"] in (1, 2):
                checkpoints.save(state["step"])
                checkpoints.wait()
                assert steps_in(folder)[-1] >= state["step"]

    run(2, folder, save)
    (folder / "step-2" / "rank-1.pt").unlink()
    if stand_in:
        shutil.copy(folder / stand_in, folder / "step-2" / "rank-1.pt")
    assert run(ranks, folder, restore) == [(1, {"step": 1})] * ranks
