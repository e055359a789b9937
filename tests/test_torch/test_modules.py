"""A module's state, through a variable."""

import copy
import fractions

import numpy as np
import pytest
from support import Child

from shmres import InvalidArgumentError, SharedObject, Variable

torch = pytest.importorskip("torch", reason="needs PyTorch: make test TORCH=torch==2.13.0")
from torch.ao.quantization import PerChannelMinMaxObserver  # noqa: E402

from shmres.torch import load_module, publish_module  # noqa: E402


class Noted(torch.nn.Linear):
    """Keeps whatever extra state it is given."""

    def __init__(self, note=None):
        super().__init__(2, 2)
        self.note = note

    def get_extra_state(self):
        return self.note

    def set_extra_state(self, state):
        self.note = state


class Adopting(torch.nn.Linear):
    def _load_from_state_dict(self, state, prefix, *rest):
        self.weight.data, self.bias.data = state[f"{prefix}weight"], state[f"{prefix}bias"]


def adopting_by_hook(*sizes):
    def adopt(module, state, prefix, *rest):
        module[0].weight.data = state[f"{prefix}0.weight"]

    module = torch.nn.Sequential(torch.nn.Linear(*sizes))
    module._register_load_state_dict_pre_hook(adopt, with_module=True)  # public from torch 2.5
    return module


def with_sparse_buffer():
    module = torch.nn.Module()
    module.register_buffer("links", torch.rand(3).diag().to_sparse())
    return module


def quantized():
    return torch.ao.quantization.quantize_dynamic(torch.nn.Sequential(torch.nn.Linear(3, 2)))


def assert_same(ours, theirs):
    assert type(ours) is type(theirs)
    if isinstance(ours, torch.Tensor):
        torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
    elif isinstance(ours, dict):
        assert_same(list(ours.items()), list(theirs.items()))
    elif isinstance(ours, list | tuple):
        for pair in zip(ours, theirs, strict=True):
            assert_same(*pair)
    else:
        assert ours == theirs


MODULES = {
    "versioned": lambda: PerChannelMinMaxObserver(eps=2**-9),
    "versioned by a hook": lambda: torch.nn.utils.spectral_norm(torch.nn.Linear(3, 2)),
    "scalars": lambda: torch.nn.BatchNorm1d(2).bfloat16(),
    "extra state": lambda: Noted({"seen": (3, "é", None), "mean": torch.rand(2)}),
    "a number": lambda: Noted(torch.rand(()).item()),
    "sparse": with_sparse_buffer,
    "quantized": quantized,
    "stateless": torch.nn.ReLU,
}


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")
@pytest.mark.parametrize("make", MODULES.values(), ids=MODULES)
@pytest.mark.parametrize("cls", [Variable, SharedObject])
def test_a_module_ends_as_load_state_dict_leaves_it(make, cls):
    learner, actor, expected, variable = make(), make(), make(), cls()
    expected.load_state_dict(learner.state_dict())
    assert publish_module(learner, variable) == load_module(actor, variable) == 1
    assert_same(actor.state_dict(), expected.state_dict())
    assert list(variable.snapshot().value) == list(learner.state_dict())


def test_a_shared_object_holds_tied_weights_once_and_may_hold_a_module():
    learner, actor = (torch.nn.Sequential(*[torch.nn.Linear(9, 9)] * 2) for _ in range(2))
    shared = SharedObject(learner)
    load_module(actor, shared)
    assert_same(actor.state_dict(), learner.state_dict())
    assert (publish_module(learner, shared), shared.stats()["shared_bytes"]) == (2, 4 * 90)
    with pytest.raises(InvalidArgumentError, match="this list, not a module"):
        load_module(actor, SharedObject([]))


def test_buffers_and_extra_state_may_change_size_but_parameters_may_not():
    learner = torch.nn.Sequential(PerChannelMinMaxObserver(), Noted())
    actor, variable = copy.deepcopy(learner), Variable()
    publish_module(learner, variable)
    learner[0](torch.rand(5, 2))
    learner[1].note = ["longer"] * 1000
    assert Child(publish_module, learner, variable).result() == load_module(actor, variable) == 2
    assert_same(actor.state_dict(), learner.state_dict())
    assert actor[0].min_val.shape == (5,)
    learner[1].bias = torch.nn.Parameter(torch.ones(3))
    with pytest.raises(InvalidArgumentError, match=r"shape.*'1\.bias'"):
        publish_module(learner, variable)


@pytest.mark.parametrize("make", [Adopting, adopting_by_hook])
def test_a_module_that_keeps_its_tensors_gets_its_own(make):
    learner, actor, variable = make(200, 200), make(200, 200), Variable()
    publish_module(learner, variable)
    load_module(actor, variable)
    assert not any(buffer["pinned"] for buffer in variable.stats()["buffers"])
    for parameter in actor.parameters():
        parameter.data.zero_()
    load_module(actor, variable)
    assert_same(actor.state_dict(), learner.state_dict())


def test_a_variable_made_from_a_state_dict_works_too():
    actor, variable = Noted(0), Variable(Noted(1).state_dict())
    publish_module(Noted(2), variable)
    load_module(actor, variable)
    assert_same(actor.note, 2)


def test_extra_state_of_any_class_needs_allow_pickle():
    actor, variable = Noted(), Variable()
    publish_module(Noted(fractions.Fraction(1, 3)), variable)
    with pytest.raises(InvalidArgumentError, match=r"_extra_state.*allow_pickle=True"):
        load_module(actor, variable)
    load_module(actor, variable, allow_pickle=True)
    assert actor.note == fractions.Fraction(1, 3)


def test_one_array_is_no_state():
    with pytest.raises(InvalidArgumentError, match="one array"):
        load_module(Noted(), Variable(np.zeros(2)))


def test_extra_state_from_a_gpu_loads_without_one(monkeypatch):
    variable, actor = Variable(), Noted()
    with monkeypatch.context() as patch:  # so that the bytes are those of a tensor on a GPU
        patch.setattr(torch.serialization, "location_tag", lambda storage: "cuda:7")
        publish_module(Noted({"scale": torch.ones(2)}), variable)
    assert b"cuda:7" in variable.read()["_extra_state"].tobytes()
    load_module(actor, variable)
    assert actor.note["scale"].tolist() == [1, 1]


@pytest.mark.parametrize("call", [publish_module, load_module])
def test_an_optimizer_and_a_sharded_module_are_refused(call, tmp_path):
    def sharded():
        from torch.distributed import tensor

        torch.distributed.init_process_group(
            "gloo", f"file://{tmp_path}/store", rank=0, world_size=1
        )
        call(tensor.distribute_module(layer, tensor.init_device_mesh("cpu", (1,))), Variable())

    layer = torch.nn.Linear(2, 2)
    with pytest.raises(InvalidArgumentError, match=r"not this SGD.*SharedObject"):
        call(torch.optim.SGD(layer.parameters()), Variable())
    with pytest.raises(InvalidArgumentError, match="'weight' is a DTensor"):
        Child(sharded).result()
