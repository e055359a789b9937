"""A variable's values and arithmetic."""

import itertools

import ml_dtypes
import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule, run_state_machine_as_test
from numpy.testing import assert_array_equal
from support import DEADLINE, Child, in_thread, quick_and_slow, recorded_cases, recorded_error

import shmres
from shmres import DeadlineExceededError, FailedPreconditionError, InvalidArgumentError, Variable


def truncating_divide(a, b):
    if a.dtype.kind not in "iu":
        return a / b
    return (a - np.fmod(a, b)) // b


UFUNCS = {
    "update": lambda _, b: b,
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": truncating_divide,
    "min": np.minimum,
    "max": np.maximum,
}


@pytest.mark.parametrize("case", recorded_cases("variable"))
def test_recorded_case(case):
    variable = Variable(case["initial"], dtype=case["dtype"])
    for step in case["steps"]:
        call = getattr(variable, step["op"])
        arguments = [step[key] for key in ("value", "indices", "updates") if key in step]
        if "error" in step:
            with pytest.raises(recorded_error(step["error"])):
                call(*arguments)
        elif "expect" in step:
            assert call(*arguments).tolist() == step["expect"]
        else:
            assert call(*arguments) in (None, variable.version)
        assert variable.is_initialized() == ("after" in step)
        if "after" in step:
            assert variable.read().tolist() == step["after"]
            assert variable.copy_on_read == step["copy_on_read"]


@pytest.mark.parametrize("dtype", quick_and_slow(["float32"], ["int16"]))
def test_agrees_with_numpy_and_no_value_once_read_changes(dtype):
    numbers = st.integers(-300, 300).filter(bool)

    class Machine(RuleBasedStateMachine):
        def __init__(self):
            super().__init__()
            self.model, self.version, self.sparse, self.seen = np.ones((2, 5), dtype), 1, False, []
            self.variables = [Variable(self.model, shape=(None, 5))]
            self.variables.append(shmres.attach(self.variables[0].handle))

        @property
        def variable(self):
            self.variables.reverse()
            return self.variables[0]

        def wrote(self, version):
            self.version += 1
            assert version == self.version

        @rule(value=arrays(dtype, st.tuples(st.integers(1, 900), st.just(5)), elements=numbers))
        def assign(self, value):
            self.wrote(self.variable.assign(value))
            self.model = value.copy()

        @rule(data=st.data(), name=st.sampled_from(["add", "sub"]))
        def combine(self, data, name):
            delta = data.draw(arrays(dtype, self.model.shape, elements=numbers))
            self.wrote(getattr(self.variable, f"assign_{name}")(delta))
            self.model = UFUNCS[name](self.model, delta)

        @rule(data=st.data(), name=st.sampled_from(sorted(UFUNCS)))
        def scatter(self, data, name):
            indices = data.draw(st.lists(st.integers(0, len(self.model) - 1), max_size=6))
            updates = data.draw(arrays(dtype, (len(indices), 5), elements=numbers))
            self.wrote(getattr(self.variable, f"scatter_{name}")(indices, updates))
            for index, row in zip(indices, updates, strict=True):
                self.model[index] = UFUNCS[name](self.model[index], row)
            self.seen.append((self.variable.gather(indices), self.model[indices]))
            self.sparse = True

        @rule()
        def refuse(self):
            with pytest.raises(InvalidArgumentError):
                self.variable.scatter_add([0, len(self.model)], 1)

        @rule()
        def disable(self):
            self.variable.disable_copy_on_read()
            self.sparse = False

        @rule()
        def keep_a_view(self):
            self.seen.append((self.variable.read()[::-1], self.model[::-1].copy()))

        @rule()
        def forget(self):
            del self.seen[::2]

        @invariant()
        def agrees(self):
            for value, expected in [*self.seen, (self.variable.read(), self.model)]:
                assert_array_equal(value, expected, strict=True)
            assert (self.variable.version, self.variable.copy_on_read) == (
                self.version,
                self.sparse,
            )

    options = settings(max_examples=30, stateful_step_count=30, deadline=None, derandomize=True)
    with np.errstate(all="ignore"):
        run_state_machine_as_test(Machine, settings=settings(options, database=None))


@pytest.mark.parametrize("name", UFUNCS)
@pytest.mark.parametrize("dtype", [*"bBhHiIlLefd", ml_dtypes.bfloat16], ids=str)
def test_kernels_match_numpy_on_any_bits(dtype, name):
    dtype, chance = np.dtype(dtype), np.random.default_rng(0)
    old, updates = (
        np.frombuffer(chance.bytes(2 * 3 * 30_001 * dtype.itemsize), dtype).reshape(2, 3, -1).copy()
    )
    with np.errstate(all="ignore"):
        updates[updates == 0] = 1
        if dtype.kind == "i":
            old[0, 0], updates[0, 0] = np.iinfo(dtype).min, -1
        expected = UFUNCS[name](old, updates)
        variable = Variable(old)
        getattr(variable, f"scatter_{name}")([0, 1, 2], updates)
        result = variable.read()
        assert ((result == expected) | ((result != result) & (expected != expected))).all()


@pytest.mark.parametrize("dtype", ["complex64", "complex128", "clongdouble", "longdouble"])
def test_wide_and_complex_numbers(dtype):
    number = 1 + 2j if dtype.startswith("c") else 3
    variable = Variable([number], dtype=dtype)
    for name in ("add", "mul", "sub", "div"):
        getattr(variable, f"scatter_{name}")(0, number)
    assert variable.gather(0) == pytest.approx(2 * number - 1)


@pytest.mark.parametrize("value", [[True, False], ["ab", "c"], np.array([1, 2], "M8[s]")], ids=str)
def test_other_dtypes_can_only_be_replaced(value):
    variable = Variable(value)
    variable.scatter_update(0, value[1])
    assert list(variable.read()) == [value[1]] * 2
    with pytest.raises(InvalidArgumentError, match="has no 'add'"):
        variable.assign_add(value)


@pytest.mark.parametrize(
    ("call", "arguments", "message"),
    [
        ("assign", ([1, 2],), r"\(2, 2\).*\(2,\)"),
        ("assign", ({"a": 1},), "one array"),
        ("assign", ([[1, 2], [3, 4.5]],), "4.5"),
        ("gather", ([0.5],), "indices"),
        ("gather", ([True, False],), "mask"),
        ("gather", ([0, 2**63],), "indices"),
        ("scatter_add", ([0, -1], 1), "index -1.*2 rows"),
        ("scatter_add", ([0], [[1, 2, 3]]), r"\(1, 2\).*\(1, 3\)"),
        ("scatter_div", ([0], 0), "zero"),
    ],
)
def test_bad_input_changes_nothing_not_even_the_mode(call, arguments, message):
    variable = Variable([[1, 2], [3, 4]], shared_name="v")
    with pytest.raises(InvalidArgumentError, match=f"(?=.*Variable 'v').*{message}"):
        getattr(variable, call)(*arguments)
    assert (variable.version, variable.copy_on_read) == (1, False)


def test_a_dict_is_one_value():
    first = {"w": np.ones((2, 3), ml_dtypes.bfloat16), "step": 0, "none": np.ones(0)}
    variable = Variable(first, shape={"none": [None]})
    assert variable.assign({"step": 1, "none": [5], "w": np.full((2, 3), 2)}) == 2
    assert variable.assign_add(variable.read()) == 3
    value = Child(lambda: shmres.attach(variable.handle).read()).result()
    assert list(value) == list(first)
    assert (value["w"].dtype, value["w"][0, 0], value["step"]) == (ml_dtypes.bfloat16, 4, 2)
    with pytest.raises(InvalidArgumentError, match=r"lacks the keys \['none'\].*\['x'\]"):
        variable.assign({"w": first["w"], "step": 0, "x": 1})
    with pytest.raises(InvalidArgumentError, match=r"\(\).*\(1,\).*array 'step'"):
        variable.assign(first | {"step": [1]})
    for call in (lambda: variable.gather([0]), variable.unlocked_view):
        with pytest.raises(InvalidArgumentError, match="dict"):
            call()


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("size", [2, 5000])
def test_reads_are_read_only_or_go_into_out(sparse, size):
    variable = Variable(np.arange(size))
    if sparse:
        variable.gather(0)
    value, out = np.asarray(variable), np.zeros(size, int)
    with pytest.raises(ValueError, match="WRITEABLE"):
        value.flags.writeable = True
    assert any(one["pinned"] for one in variable.stats()["buffers"]) == (size > 2 and not sparse)
    assert variable.read(out) is out
    assert out.tolist() == np.array(variable, float).tolist() == list(range(size))
    assert variable.stats()["copies"] == 3 * sparse
    with pytest.raises(InvalidArgumentError, match="out"):
        variable.read(np.zeros(3, int))


def test_only_the_creator_calls_the_function_and_attachers_must_agree():
    calls = itertools.count()
    variables = [Variable(lambda: [next(calls)] * 2, shared_name="v") for _ in range(3)]
    assert (next(calls), Variable([5, 5], shared_name="v").read().tolist()) == (1, [0, 0])
    assert variables[0].handle.dtypes_and_shapes == ((9, (2,)),)
    for options in ({"dtype": "int32"}, {"shape": (3,)}, {"initial_value": [1, 2, 3]}):
        with pytest.raises(InvalidArgumentError, match=r"int64.*int32|\(2,\).*\(3,\)"):
            Variable(**options, shared_name="v", persist=True)
    assert not variables[0].stats()["persist"]


@pytest.mark.parametrize(
    ("value", "error", "cause"),
    [
        (lambda: 1 / 0, ZeroDivisionError, "division"),
        ([None], InvalidArgumentError, "not object values"),
        ({"a": {"b": 1}}, InvalidArgumentError, "flat dict"),
        ({1: 2}, InvalidArgumentError, "keys must be strings"),
        ([[1], []], InvalidArgumentError, "not an array"),
        (range(10**15), shmres.ResourceExhaustedError, "too large"),
    ],
)
def test_a_failed_creation_leaves_no_name(value, error, cause):
    with pytest.raises(error, match=cause):
        Variable(value, shared_name="v")
    assert Variable(1, shared_name="v").created


def test_wait_newer():
    actor = Variable(shared_name="v")
    with pytest.raises(DeadlineExceededError):
        actor.wait_newer(0, timeout=0.01)
    waiting = in_thread(actor.wait_newer, 0)
    Child(lambda: Variable([1.5], shared_name="v").version).result()
    assert waiting.result(DEADLINE) == ([1.5], 1)
    actor.assign([2])
    actor.scatter_add(0, 1)
    assert actor.wait_newer(1, timeout=0) == ([3], 3)


def test_an_unlocked_view_is_the_live_array_and_holds_it_in_place():
    variable = Variable([1, 2], shape=(None,))
    before, view = variable.read(), variable.unlocked_view()
    Child(view.fill, 5).result()
    variable.assign_add([1, 2])
    variable.scatter_mul(0, 2)
    assert (view.tolist(), variable.read().tolist(), before.tolist()) == ([12, 7], [12, 7], [1, 2])
    for call in (variable.disable_copy_on_read, lambda: variable.assign([1])):
        with pytest.raises(FailedPreconditionError, match="unlocked_view"):
            call()
    variable.scatter_update([1, 0], view)
    assert view.tolist() == [7, 12]
    del view
    variable.assign([1])
    variable.disable_copy_on_read()


@pytest.mark.parametrize("name", UFUNCS)
@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_short_floats_match_numpy_when_subnormals_are_flushed(dtype, name):
    torch = pytest.importorskip("torch", reason="needs PyTorch: make test TORCH=torch==2.13.0")
    values = np.arange(2**16, dtype="u2").view(dtype)
    others = np.random.default_rng(0).integers(1, 0x800, 2**16, "u2").view(dtype)
    if name == "div":
        others = np.full(2**16, 0.75, dtype)
    variable = Variable(values)
    if not torch.set_flush_denormal(True):
        pytest.skip("this processor has no such mode")
    try:
        getattr(variable, f"scatter_{name}")(np.arange(2**16), others)
        with np.errstate(all="ignore"):
            assert_array_equal(
                *(a.astype("f4") for a in (variable.read(), UFUNCS[name](values, others)))
            )
        assert Variable(3e-5, dtype=dtype).read() == dtype(3e-5) != 0
    finally:
        torch.set_flush_denormal(False)


def test_only_a_scalar_bool_variable_can_be_false():
    flag = Variable(False)
    assert not flag
    Child(flag.assign, True).result()
    assert flag
    flag.detach()
    with pytest.raises(FailedPreconditionError, match="detached"):
        bool(flag)
    others = [Variable(), Variable(0), Variable([False]), Variable({"stop": False})]
    assert all(others)
    for variable in others:
        variable.detach()
    assert all(others)


def test_shape_dtype_and_ndim_follow_the_value():
    def described(variable):
        return variable.shape, variable.dtype, variable.ndim

    assert described(Variable()) == (None, None, None)
    rows = Variable(dtype="float16", shape=(None, 3))
    assert described(rows) == ((None, 3), np.float16, 2)
    for count in (2, 5):
        Child(rows.assign, np.ones((count, 3))).result()
        assert described(rows) == ((count, 3), np.float16, 2)
    assert described(Variable({"a": [True], "b": 1.0})) == (
        {"a": (1,), "b": ()},
        {"a": np.bool_, "b": np.float64},
        {"a": 1, "b": 0},
    )


def test_resize_frees_only_the_named_and_undeclared_shapes():
    first = {"free": [1], "declared": [1], "other": [1]}
    variable = Variable(first, shape={"declared": (1,)})
    variable.assign(first | {"free": [[1, 2]]}, resize=["free"])
    assert variable.shape["free"] == (1, 2)
    for key in ("declared", "other"):
        with pytest.raises(InvalidArgumentError, match=f"shape.*'{key}'"):
            variable.assign(first | {key: [1, 2]}, resize=["free", "declared"])


def test_absurdly_many_indices_are_explained():
    with pytest.raises(shmres.ResourceExhaustedError, match=r"indices.*too large"):
        Variable([1]).gather(np.broadcast_to(0, 10**15))


@pytest.mark.parametrize("resize", [True, None, "weights", [0]])
def test_resize_must_list_keys(resize):
    variable = Variable({"w": [1]})
    with pytest.raises(InvalidArgumentError, match="resize must be a list"):
        variable.assign({"w": [1, 2]}, resize=resize)
    assert variable.assign({"w": [1, 2]}, resize=iter(["w"])) == 2


def test_setting_value_points_to_assign():
    stop = Variable(False)
    with pytest.raises(AttributeError, match="assign"):
        stop.value = True
    assert not hasattr(stop, "value")
