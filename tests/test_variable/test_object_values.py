"""What the libraries make comes out of a shared object equal, and on its shared memory."""

import copyreg
import json
import subprocess
import threading
from pathlib import Path

import numpy as np
import pytest
from support import DEADLINE, Child, script

from shmres import InvalidArgumentError, SharedObject

GRID = np.arange(40_000.0).reshape(200, 200)


def is_shared(address):
    for line in Path("/proc/self/maps").read_text().splitlines():
        start, end = (int(bound, 16) for bound in line.split()[0].split("-"))
        if start <= address < end:
            return "/dev/shm/shmres-" in line
    return False


def through(value):
    """The value as it is got after another process has set it, and the bytes that are shared."""
    shared = SharedObject()
    Child(shared.set, value).result()
    assert shared.stats()["pickle_bytes"] < 8000
    return shared.get(), shared.stats()["shared_bytes"]


ARRAYS = {
    "C": GRID,
    "Fortran": GRID.T,
    "permuted": GRID.reshape(20, 10, 200).transpose(1, 2, 0),
    "reversed": GRID[::-1, ::-1],
    "with gaps": GRID[::-2, 1::3],
    "big-endian": GRID.astype(">i4"),
    "times": GRID.astype("M8[s]"),
    "text": GRID.astype("U7"),
    "records": np.rec.fromarrays([GRID.astype("u1"), GRID], names="a,b"),
    "unaligned": np.frombuffer(b"\0" + GRID.tobytes(), "f8", offset=1),
}


@pytest.mark.parametrize("array", ARRAYS.values(), ids=ARRAYS)
def test_an_array_of_any_layout(array):
    got, size = through(array)
    np.testing.assert_array_equal(got, array, strict=True)
    assert (type(got), got.flags.writeable) == (type(array), array.flags.writeable)
    assert (size, is_shared(got.ctypes.data), got.flags.aligned) == (array.nbytes, True, True)


def test_unusual_arrays(tmp_path):
    np.save(tmp_path / "grid.npy", GRID)
    masked = np.ma.MaskedArray(GRID + 0, GRID < 9, fill_value=-1)
    few = [np.array(1.5), np.empty((0, 3)), np.array([None, "a"]), np.array(["é"], "T")]
    (mapped, got, spread, *rest), size = through(
        [np.load(tmp_path / "grid.npy", "r"), masked, np.broadcast_to(GRID[0], (999, 200)), *few]
    )
    assert size < 2.2 * GRID.nbytes
    assert all(is_shared(array.ctypes.data) for array in (mapped, got, got.mask, spread))
    np.testing.assert_equal([mapped, got.filled(), spread[-1]], [GRID, masked.filled(), GRID[0]])
    assert repr(rest) == repr(few)


def test_views_stay_views():
    views = [GRID, GRID[5:], GRID.T, GRID[::-3, 7], GRID.view("i8")]
    got, size = through(views)
    np.testing.assert_equal(got, views)
    got[0][:] = 0
    assert (size, any(view.any() for view in got)) == (GRID.nbytes, False)


@pytest.mark.parametrize("library", ["numpy", "torch"])
def test_a_view_stays_aligned_beside_one_that_starts_at_an_odd_byte(library):
    module = pytest.importorskip(library)
    memory = module.arange(99, dtype=module.uint8)
    views = [memory[:2], memory[3:], memory[8:88].view(module.int64)]
    got = SharedObject(views).get()
    assert [view.tolist() for view in got] == [view.tolist() for view in views]
    assert np.asarray(got[2]).flags.aligned
    assert np.shares_memory(got[1], got[2])


@pytest.mark.parametrize("dtype", ["u1", "f2", "U1"])
def test_a_masked_array_keeps_a_default_fill_value_that_its_dtype_cannot_hold(dtype):
    masked = np.ma.MaskedArray(np.ones(2, dtype), [False, True])
    assert SharedObject(masked).get().fill_value == masked.fill_value


class Measured(np.ndarray):
    pass


def measured(array, unit):
    (made := array.view(Measured)).unit = unit
    return made


def test_an_array_is_pickled_as_copyreg_says(monkeypatch):
    def reduce(array):
        return measured, (np.asarray(array), array.unit)

    monkeypatch.setitem(copyreg.dispatch_table, Measured, reduce)
    got, size = through(measured(GRID, "metre"))
    assert (got.unit, size) == ("metre", GRID.nbytes)


def test_a_module_and_its_optimizers_state():
    torch = pytest.importorskip("torch")
    module = torch.nn.Sequential(torch.nn.Embedding(300, 40), torch.nn.Linear(40, 300))
    module[1].weight = module[0].weight
    module.register_buffer("column", module[0].weight.detach()[:, 3])
    module.register_buffer("halves", torch.rand(5).bfloat16())
    optimizer, tokens = torch.optim.Adam(module.parameters()), torch.arange(9)
    module(tokens).sum().backward(), optimizer.step()
    shared = SharedObject((module, {"optimizer": optimizer.state_dict()}))
    got, state = shared.get()
    assert torch.equal(got(tokens), module(tokens))
    torch.testing.assert_close(state["optimizer"]["state"], optimizer.state_dict()["state"])
    assert got[1].weight is got[0].weight
    assert got.column.data_ptr() == got[0].weight[0, 3].data_ptr()
    assert all(is_shared(tensor.data_ptr()) for tensor in got.state_dict().values())
    assert all(parameter.data_ptr() % 64 == 0 for parameter in got.parameters())
    assert shared.stats()["shared_bytes"] == 3 * 4 * 300 * 41 + 2 * 5 + 2 * 4

    resumed = torch.optim.Adam(got.parameters())
    resumed.load_state_dict(state["optimizer"])
    before = module(tokens)
    for network, its_optimizer in ((got, resumed), (module, optimizer)):
        network.zero_grad(), network(tokens).sum().backward(), its_optimizer.step()
    assert torch.equal(got(tokens), module(tokens))
    assert torch.equal(shared.get()[0](tokens), before)


def test_a_data_frame():
    pd, _ = pytest.importorskip("pandas"), pytest.importorskip("pyarrow")
    numbers = np.arange(5000)
    frame = pd.DataFrame(
        {
            "text": pd.array([f"é{n}" if n % 7 else None for n in numbers], "string[pyarrow]"),
            "floats": np.where(numbers % 5, numbers, np.nan),
            "counts": pd.array([n if n % 3 else None for n in numbers], "Int64"),
            "class": pd.Categorical.from_codes(numbers % 3 - 1, ["a", "b"]),
            "time": pd.date_range("2020", periods=5000, freq="s", tz="UTC"),
        },
        index=numbers**2,
    )
    shared = SharedObject(frame)
    got = shared.get()
    pd.testing.assert_frame_equal(got, frame)
    arrays = [got["floats"].to_numpy(), got["counts"].array._data, got["class"].array.codes]
    assert all(
        is_shared(a.ctypes.data) for a in [*arrays, got["time"].array.asi8, got.index.values]
    )
    assert is_shared(got["text"].array.__arrow_array__().chunk(0).buffers()[2].address)
    assert shared.stats()["pickle_bytes"] < 4000
    got.loc[1] = ["new", 0.5, 9, "b", pd.NaT]
    pd.testing.assert_frame_equal(shared.get(), frame)

    shared.set(objects := frame.astype({"text": object}))
    pd.testing.assert_frame_equal(shared.get(), objects)
    assert shared.stats()["pickle_bytes"] > 25_000
    objects.loc[4, "text"] = threading.Lock()
    with pytest.raises(InvalidArgumentError, match=r"value\['text'\]\[4\] cannot"):
        shared.set(objects)


@pytest.mark.parametrize("is_subclass", [False, True])
def test_columns_that_pandas_had_yet_to_copy_are_written_apart(is_subclass, monkeypatch):
    cls = pytest.importorskip("pandas").DataFrame
    if is_subclass:  # Its copy() is a plain DataFrame.
        cls = type("Table", (cls,), {"__module__": __name__})
        monkeypatch.setitem(globals(), "Table", cls)
    frame = cls({"a": np.zeros(9)})
    frame["b"] = frame["a"]
    got, head = SharedObject((frame, frame[:3])).get()
    got.loc[0, "b"] = 1
    assert (got.loc[0].tolist(), head.loc[0].tolist()) == ([0, 1], [0, 0])
    assert type(got) is cls


def test_an_arrow_table_is_held_once_however_it_is_sliced():
    pa = pytest.importorskip("pyarrow")
    rows = [{"text": str(n) if n % 3 else None, "list": [n] * (n % 4)} for n in range(5000)]
    whole = pa.Table.from_pylist(rows)
    got, size = through(pa.Table.from_batches(whole.to_batches(500)))
    assert (got.to_pylist(), size) == (rows, whole.get_total_buffer_size())
    assert all(is_shared(column.chunk(9).buffers()[-1].address) for column in got.columns)


@pytest.mark.parametrize("form", ["csr_matrix", "csc_array", "coo_array", "bsr_array"])
def test_a_sparse_matrix(form):
    matrix = getattr(pytest.importorskip("scipy.sparse"), form)(GRID % 3)
    got, _ = through(matrix)
    assert (type(got), is_shared(got.data.ctypes.data)) == (type(matrix), True)
    np.testing.assert_array_equal(got @ GRID, matrix @ GRID)


@pytest.mark.slow
def test_estimators():
    pytest.importorskip("sklearn")
    from sklearn import ensemble, neighbors, pipeline, preprocessing, svm

    points = np.random.default_rng(0).random((600, 8))
    models = [
        neighbors.KNeighborsClassifier(algorithm="kd_tree"),
        pipeline.make_pipeline(preprocessing.StandardScaler(), svm.SVC()),
        ensemble.RandomForestClassifier(3),
    ]
    got, _ = through([model.fit(points, points[:, 0] > points[:, 1]) for model in models])
    for ours, theirs in zip(got, models, strict=True):
        np.testing.assert_array_equal(ours.predict(points / 2), theirs.predict(points / 2))
    assert is_shared(got[0]._fit_X.ctypes.data)
    assert is_shared(got[1][1].support_vectors_.ctypes.data)


RUN_A_MODEL = """
    import hashlib, json, sys, torch, transformers
    def load():
        return transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    torch.set_num_threads(1)
    if sys.argv[1] == "shared":
        model = shmres.SharedObject(build=load, shared_name="model").get()
    else:
        model = load()
    logits = model(torch.arange(500, 532)[None]).logits.detach().numpy()
    tied = model.lm_head.weight is model.transformer.wte.weight
    print(json.dumps([hashlib.sha256(logits).hexdigest(), tied]), flush=True)
    sys.stdin.read()
"""


@pytest.mark.slow
def test_four_programs_run_a_pretrained_model_from_one_object():
    pytest.importorskip("torch"), pytest.importorskip("transformers")
    programs = [
        subprocess.Popen([*script(RUN_A_MODEL), how], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        for how in ["private"] + ["shared"] * 4
    ]
    try:
        private, *shared = [json.loads(program.stdout.readline()) for program in programs]
        assert shared == [[private[0], True]] * 4
        stats = SharedObject(shared_name="model").stats()
        assert (stats["version"], stats["shared_bytes"]) == (1, 4 * 81_912_576)
    finally:
        for program in programs:
            program.communicate(timeout=DEADLINE)
