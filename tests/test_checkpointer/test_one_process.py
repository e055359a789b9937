"""What is saved comes back, and what cannot is refused with nothing lost."""

import fractions
import gc
import os
import random
import shutil
import threading

import numpy as np
import pytest
from support import TESTS, Child, run_script, run_with_small_shm, unshared, until

import shmres
from test_checkpointer.watching import steps_in, writers_of

torch = pytest.importorskip("torch", reason="needs PyTorch: make test TORCH=torch==2.13.0")

from shmres.torch import Checkpointer, DataLoader  # noqa: E402

nn = torch.nn
needs_a_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def save(folder, objects, *steps, **options):
    with Checkpointer(folder, objects, **options) as checkpoints:
        for step in steps:
            checkpoints.save(step)


def restore(folder, objects, **options):
    with Checkpointer(folder, objects) as checkpoints:
        return checkpoints.restore(**options)


def load(folder, step, **options):
    return torch.load(folder / f"step-{step}" / "rank-0.pt", weights_only=True, **options)


def assert_same(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


class Noisy:
    def __len__(self):
        return 12

    def __getitem__(self, index):
        return torch.rand(4) + index + random.random() + np.random.rand()


def train(folder, until_step, device="cpu", **options):
    random.seed(0), np.random.seed(0), torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 1))
    optimizer = torch.optim.Adam(model.to(device).parameters())
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)
    loader, log = DataLoader(Noisy(), 4, shuffle=True, **options), {"losses": []}
    parts = {
        "model": model,
        "optimizer": optimizer,
        "scheduler": scheduler,
        "loader": loader,
        "log": log,
    }
    with Checkpointer(folder, parts) as checkpoints:
        step = checkpoints.restore()
        while True:
            for batch in loader:
                optimizer.zero_grad()
                (loss := model(batch.to(device)).square().mean()).backward()
                optimizer.step(), scheduler.step(), log["losses"].append(loss.item())
                checkpoints.save(step := step + 1, disk=False)
                if step == until_step:
                    return model.state_dict(), log


@pytest.mark.parametrize(
    "options",
    [
        {},
        pytest.param({"num_workers": 2}, marks=pytest.mark.slow),
        pytest.param({"num_workers": 2, "persistent_workers": True}, marks=pytest.mark.slow),
        pytest.param({"num_workers": 1, "seed": 3}, marks=pytest.mark.slow),
        pytest.param({"device": "cuda"}, marks=needs_a_gpu),
    ],
    ids=str,
)
def test_a_resumed_run_is_the_unbroken_one(folder, options):
    for step in (2, 3):  # within an epoch, and at its end
        train(folder / "broken", step, **options)
    assert_same(train(folder / "broken", 8, **options), train(folder / "unbroken", 8, **options))


@pytest.mark.filterwarnings("ignore")  # torch's, of sparse and quantized tensors
@pytest.mark.parametrize("mmap", [False, True])
def test_torch_loads_every_kind_of_tensor(folder, mmap):
    base = torch.arange(24.0).reshape(4, 6)
    (marked := torch.ones(2)).note = "kept"
    state = {
        "views": [base, base.t(), base[1:, ::2], base.view(torch.int32), base[0].expand(3, 6)],
        "dtypes": [
            base.to(one) for one in (torch.bfloat16, torch.bool, torch.cfloat, torch.uint16)
        ],
        "small": [torch.tensor(7), torch.empty(0, 3), torch.empty(0, dtype=torch.int8)],
        "odd": [base.to_sparse(), (base * 1j).conj(), (base * 1j).conj().imag, marked],
        "quantized": torch.quantize_per_tensor(base, 0.5, 0, torch.qint8),
        "parameter": nn.Parameter(base + 1),
        "large": [torch.rand(size) for size in (5_000_001, 3, 4_000_003)],
    }
    save(folder, {"state": state}, 1)
    loaded = load(folder, 1, mmap=mmap)
    assert_same(loaded, {"state": state})
    assert type(loaded["state"]["parameter"]) is nn.Parameter
    assert loaded["state"]["odd"][-1].note == "kept"
    assert len({view.untyped_storage().data_ptr() for view in loaded["state"]["views"]}) == 1
    assert loaded["state"]["large"][-1].data_ptr() % 64 == 0


def test_the_copy_is_whole_where_no_thread_can_start(folder, monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    objects = {"state": {"x": torch.rand(5_000_000)}}
    with Checkpointer(folder, objects) as checkpoints, monkeypatch.context() as patch:
        patch.setattr(torch, "get_num_threads", lambda: 2)
        patch.setattr(threading.Thread, "start", refuse)
        checkpoints.save(1)
    assert_same(load(folder, 1), objects)


@needs_a_gpu
def test_tensors_leave_the_gpu_before_save_returns_and_go_back_to_it(folder):
    last = torch.device("cuda", torch.cuda.device_count() - 1)
    state = {"gpu": torch.ones(1 << 24, device=last), "host": torch.ones(3)}
    with Checkpointer(folder, {"state": state}) as checkpoints:
        state["gpu"] *= 2
        checkpoints.save(1)
        state["gpu"].zero_()
    drawn = torch.rand(3, device=last)
    restore(folder, {"state": (restored := {})})
    assert_same(restored, {"gpu": torch.full([1 << 24], 2.0, device=last), "host": torch.ones(3)})
    assert_same(torch.rand(3, device=last), drawn)


def test_a_dict_is_restored_in_place_and_may_grow(folder):
    state = {"weights": torch.ones(2), "seen": [1], "a": torch.ones(1), "b": torch.zeros(1)}
    with Checkpointer(folder, {"state": state}) as checkpoints:
        for step in range(4):
            state["history"] = torch.arange(100**step)
            checkpoints.save(step)
    weights, seen, zero = nn.Parameter(torch.zeros(2)), [], torch.zeros(1)
    fresh = {
        "weights": weights,
        "seen": seen,
        "a": zero,
        "b": zero,
        "history": torch.empty(0),
        "gone": 1,
    }
    assert restore(folder, {"state": fresh}) == 3
    assert_same(fresh, state)
    assert (weights.tolist(), seen) == ([1, 1], [1])


@pytest.mark.parametrize("order", [list, reversed])
def test_what_shared_memory_at_first_and_has_parted_since_comes_back_apart(folder, order):
    def objects():
        model, table, seen = nn.Linear(1, 1, bias=False), torch.zeros(2), []
        best = {"weights": model.state_dict(), "tied": model.weight, "row": table[0], "seen": seen}
        log = {"table": table, "place": table[0], "seen": seen}
        return {"model": model, "best": best, "log": log}

    saved, fresh = objects(), objects()
    saved["best"] |= {
        "weights": {"weight": torch.ones(1, 1)},
        "row": torch.tensor(3.0),
        "seen": [4],
    }
    saved["log"]["place"] = saved["log"]["table"][1].fill_(5)
    save(folder, saved, 1)
    restore(folder, dict(order(fresh.items())))
    assert_same(fresh.pop("model").weight, saved.pop("model").weight)
    assert_same(fresh, saved)


def test_what_was_tied_stays_tied(folder):
    def objects():
        model, seen = nn.Linear(1, 1), []
        return {"state": {"a": model.bias, "b": model.bias, "c": seen, "d": seen}, "model": model}

    save(folder, objects(), 1)
    restore(folder, fresh := objects())
    assert fresh["state"]["a"] is fresh["state"]["b"] is fresh["model"].bias
    assert fresh["state"]["c"] is fresh["state"]["d"]


def test_only_the_ranks_files_beyond_keep_are_removed(folder):
    theirs = [
        folder / name for name in ("notes", "step-1/notes", "step-0/a.pt", "step-01/rank-0.pt")
    ]
    for path in theirs:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
    save(folder, {"state": {}}, 1, 2, 3, 4, keep=2)
    kept = [folder / f"step-{step}" / "rank-0.pt" for step in (3, 4)]
    found = {path for path in folder.rglob("*") if path.is_file() and path.suffix != ".lock"}
    assert found == {*theirs, *kept}


def test_a_step_in_memory_is_written_only_if_it_is_the_last(folder):
    with Checkpointer(folder, {"state": (state := {})}) as checkpoints:
        for state["step"] in range(1, 6):
            checkpoints.save(state["step"], disk=state["step"] == 2)
        checkpoints.wait()
        assert steps_in(folder) == [2]
    assert [load(folder, step)["state"] for step in steps_in(folder)] == [{"step": 2}, {"step": 5}]


def test_restore_goes_back_to_the_last_save_of_this_run(folder):
    with Checkpointer(folder, {"state": (state := {"loss": 1})}) as checkpoints:
        assert checkpoints.restore() == 0
        checkpoints.save(7, disk=False)
        state["loss"] = float("nan")
        assert (checkpoints.restore(), state) == (7, {"loss": 1})


@pytest.mark.parametrize("harm", ["cut", "flip"])
def test_a_damaged_step_is_passed_over_but_never_the_last_one(folder, harm):
    def damage(step):
        data = bytearray((path := folder / f"step-{step}" / "rank-0.pt").read_bytes())
        data[100] ^= harm == "flip"
        path.write_bytes(data[:-1] if harm == "cut" else data)

    save(folder, objects := {"state": {"x": torch.ones(99)}}, 1, 3)
    damage(3)
    with Checkpointer(folder, objects) as checkpoints:
        with pytest.warns(RuntimeWarning, match="in step 3, rank-0.pt (is cut|does not match)"):
            assert checkpoints.restore() == 1
        checkpoints.save(2)
    assert (folder / "step-3.damaged" / "rank-0.pt").exists()
    damage(1), damage(2)
    with pytest.raises(shmres.DataLossError, match=r"no step in .* is sound"):
        restore(folder, objects)
    assert steps_in(folder) == [1, 2]


def test_what_does_not_fit_is_refused_before_anything_changes(folder):
    def objects(width, length=9):
        model = nn.Linear(width, 2)
        optimizer, loader = torch.optim.SGD(model.parameters()), DataLoader(range(length), seed=0)
        return {
            "model": model,
            "optimizer": optimizer,
            "scaler": torch.amp.GradScaler("cpu", enabled=width > 3),
            "table": {"x": torch.ones(width)},
            "loader": loader,
        }

    next(iter((saved := objects(3))["loader"]))
    save(folder, {"first": {"changed": True}} | saved, 1)
    wrong, longer = objects(4, 10), nn.Linear(3, 2)
    longer.extra = nn.Linear(1, 1)
    for name, entry, message in [
        ("other", {}, "has no 'other', only"),
        ("model", wrong["model"], r"model\['weight'\] has shape \(2, 4\) here, but \(2, 3\)"),
        ("model", longer, r"model\['extra.*is here, but not in the checkpoint"),
        ("optimizer", wrong["optimizer"], r"has shape \[2, 4\] here, but \[2, 3\]"),
        ("optimizer", torch.optim.Adam(saved["model"].parameters()), "class Adam here, but SGD"),
        ("scaler", wrong["scaler"], "scaler is enabled here, but not in the checkpoint"),
        ("table", wrong["table"], r"table\['x'\] has shape \(4,\) here, but \(3,\)"),
        ("loader", wrong["loader"], "Loader"),
    ]:
        torch.rand(1)
        first, before = {}, torch.get_rng_state()
        with pytest.raises(shmres.InvalidArgumentError, match=message):
            restore(folder, {"first": first, name: entry})
        assert (first, torch.get_rng_state().equal(before)) == ({}, True)


@pytest.mark.filterwarnings("ignore")
def test_modules_that_take_their_shapes_from_the_state(folder):
    def make():
        return nn.Sequential(nn.LazyLinear(2), torch.ao.quantization.PerChannelMinMaxObserver())

    (model := make())(torch.ones(3, 5))
    save(folder, {"model": model}, 1)
    restore(folder, {"model": (fresh := make())})
    assert_same(fresh.state_dict(), model.state_dict())


def test_a_state_that_does_not_pickle_leaves_the_last_step(folder):
    with Checkpointer(folder, {"fine": {}, "state": (state := {"x": 1})}) as checkpoints:
        checkpoints.save(1, disk=False)
        state["lock"] = threading.Lock()
        with pytest.raises(shmres.InvalidArgumentError, match="of 'state' does not pickle"):
            checkpoints.save(2)
    assert (steps_in(folder), load(folder, 1)["state"]) == ([1], {"x": 1})


def test_a_tensor_without_its_memory_is_refused(folder):
    (tensor := torch.ones(9)).untyped_storage().resize_(0)
    with pytest.raises(shmres.InvalidArgumentError, match="memory has been freed"):
        save(folder, {"state": {"x": tensor}}, 1)


def test_other_objects_are_unpickled_only_when_allowed(folder):
    save(folder, {"state": {"x": fractions.Fraction(1, 3)}}, 1)
    with pytest.raises(shmres.InvalidArgumentError, match="pass allow_pickle=True"):
        restore(folder, {"state": (state := {})})
    restore(folder, {"state": (state := {})}, allow_pickle=True)
    assert state == {"x": fractions.Fraction(1, 3)}


def test_a_lower_step_is_refused_and_the_same_one_replaced(folder):
    save(folder, {"state": {"run": 1}}, 5)
    with pytest.raises(shmres.FailedPreconditionError, match="step 1 is below step 6"):
        save(folder, {"state": {"run": 2}}, 1)
    with Checkpointer(folder, {"state": (state := {})}) as checkpoints:
        step, state["run"] = checkpoints.restore(), 3
        checkpoints.save(step)
    assert (steps_in(folder), load(folder, 5)["state"]) == ([5], {"run": 3})


@pytest.mark.parametrize(
    ("objects", "keep", "message"),
    [
        (nn.Linear(1, 1), 1, "give the objects by name"),
        ({"step": 3}, 1, "keep it in a dict"),
        ({"all": {"model": nn.Linear(1, 1)}}, 1, "give it a name of its own"),
        ({"loader": torch.utils.data.DataLoader([1])}, 1, "import DataLoader from shmres.torch"),
        ({"all": {"it": torch.utils.data.DataLoader([1])}}, 1, r"all\['it'\] is torch's Data"),
        ({}, 0, "keep must be at least 1"),
    ],
)
def test_bad_arguments(folder, objects, keep, message):
    with pytest.raises(shmres.InvalidArgumentError, match=message):
        Checkpointer(folder, objects, keep)
    assert not folder.exists()


def test_a_folder_that_cannot_be_made(folder):
    folder.touch()
    with pytest.raises(shmres.NotFoundError, match="run/inner cannot be used: Not a directory"):
        Checkpointer(folder / "inner", {})


@pytest.mark.slow
def test_a_full_disk_and_a_read_only_one(folder):
    folder.mkdir()
    mount = f'mount -t tmpfs -o size=4m tmpfs {folder} && exec "$@"'
    source = f"""
        import os, pytest, torch
        from shmres.torch import Checkpointer
        state = dict(x=torch.ones(9))
        with Checkpointer({str(folder)!r}, dict(state=state), keep=1) as checkpoints:
            checkpoints.save(1)
            state["large"] = torch.ones(2_000_000)
            with pytest.raises(shmres.ResourceExhaustedError, match="step 2 could.*No space"):
                checkpoints.save(2), checkpoints.wait()
            assert (checkpoints.restore(), list(state)) == (1, ["x"])
            checkpoints.save(3)
        assert sorted(os.listdir({str(folder)!r})) == [".shmres", "step-3"]
        assert os.system("mount -o remount,ro,bind {folder}") == 0
        with pytest.raises(shmres.FailedPreconditionError, match="cannot be used: Read-only"):
            Checkpointer({str(folder)!r}, dict(state=state))
    """
    run_script(source, prefix=unshared("--map-root-user", "--mount", "sh", "-c", mount, "sh"))


@pytest.mark.slow
def test_a_gigabyte_saves_in_a_small_dev_shm(folder):
    source = f"""
        import torch
        from shmres.torch import Checkpointer
        state = dict(enumerate(torch.full([2_500_000], float(n)) for n in range(100)))
        with Checkpointer({str(folder)!r}, dict(state=state)) as checkpoints:
            checkpoints.save(1)
            state.clear()
            checkpoints.restore()
        print(sum(4 * int((tensor == n).sum()) for n, tensor in state.items()))
    """
    assert run_with_small_shm(source, 64).stdout == f"{10**9}\n"
    shutil.rmtree(folder)


def test_a_notebooks_cell_may_run_again(folder):
    first = Checkpointer(folder, {"state": {"cell": 1}})
    first.save(1, disk=False)
    second = Checkpointer(folder, {"state": (state := {})})
    assert (second.restore(), state) == (1, {"cell": 1})
    with pytest.raises(shmres.FailedPreconditionError, match="replaced by a later one"):
        first.save(2)
    second.save(2, disk=False)
    del second
    gc.collect()
    assert (steps_in(folder), writers_of(folder)) == ([1, 2], [])


def test_a_fork_neither_saves_nor_keeps_the_memory(folder):
    def in_a_fork():
        assert "shmres saves" not in open("/proc/self/maps").read()  # noqa: SIM115
        checkpoints.save(2)

    with Checkpointer(folder, {"state": {}}) as checkpoints:
        checkpoints.save(1)
        with pytest.raises(shmres.FailedPreconditionError, match="forked from"):
            Child(in_a_fork).result()
    assert steps_in(folder) == [1]


@pytest.mark.slow
def test_ls_shows_the_writer_and_its_step(folder):
    def listing():
        source = "from shmres.cli import main; main(['ls'])"
        return run_script(source, env=os.environ | {"COLUMNS": "300"}).stdout

    with Checkpointer(folder, {}) as checkpoints:
        checkpoints.save(41, disk=False)
        until(lambda: "step 41" in listing())
        assert "Writer" in listing()


def test_the_sample_of_format_1(folder):
    shutil.copytree(TESTS / "saved" / "checkpointer_1", folder)
    model, log = nn.Linear(2, 1), {}
    optimizer = torch.optim.SGD(model.parameters(), momentum=0.5)
    assert restore(folder, {"model": model, "optimizer": optimizer, "log": log}) == 7
    assert (model.weight.tolist(), log) == ([[1, 2]], {"best": 0.25})
    assert optimizer.state[model.bias]["momentum_buffer"].tolist() == [1]
    assert (random.random(), np.random.rand()) == (0.8444218515250481, 0.5488135039273248)


def test_an_earlier_runs_step_is_never_replaced_or_passed_over_unasked(tmp_path):
    with Checkpointer(tmp_path, {"best": {"loss": 1}}) as checkpoints:
        checkpoints.save(5)
    with pytest.raises(shmres.InvalidArgumentError, match="give the folder above"):
        Checkpointer(tmp_path / "step-5", {})
    with Checkpointer(tmp_path, {"best": {"loss": 9}}) as checkpoints:
        with pytest.raises(shmres.FailedPreconditionError, match="go on from what restore"):
            checkpoints.save(5)
        (tmp_path / "step-5/rank-0.pt").unlink()
        with pytest.raises(shmres.DataLossError, match="step 5 has no files"):
            checkpoints.restore()
