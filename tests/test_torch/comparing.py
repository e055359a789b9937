"""Running a program under torch's DataLoader and under ours, and comparing all that it can see."""

import collections.abc
import contextlib
import random
import warnings
import zlib

import numpy as np
import pytest

torch = pytest.importorskip("torch", reason="needs PyTorch: make test TORCH=torch==2.13.0")
import shmres.torch  # noqa: E402

data = torch.utils.data


def described(value):
    """Plain data that differs if the type, dtype, shape, strides, bits or attributes do."""
    kind = type(value).__qualname__
    if isinstance(value, torch.Tensor):
        if value.is_nested:
            return kind, [described(part) for part in value.unbind()]
        is_dense = value.layout is torch.strided
        strides = value.stride() if is_dense and value.numel() > 1 else None
        flat = value.detach().to_dense().as_subclass(torch.Tensor).reshape(-1).clone()
        bits = zlib.crc32(flat.view(torch.uint8).numpy()) if flat.numel() else 0
        return (
            kind,
            str(value.dtype),
            str(value.layout),
            value.shape,
            strides,
            value.requires_grad,
            bits,
        )
    if isinstance(value, np.ndarray):
        order = value.flags.c_contiguous, value.flags.f_contiguous, value.flags.writeable
        return (
            kind,
            str(value.dtype),
            value.shape,
            order,
            zlib.crc32(repr(value.tolist()).encode() if value.dtype.hasobject else value.tobytes()),
        )
    attributes = {key: described(part) for key, part in getattr(value, "__dict__", {}).items()}
    if isinstance(value, collections.abc.Mapping):
        return kind, [(key, described(part)) for key, part in value.items()], attributes
    if isinstance(value, list | tuple):
        return kind, [described(part) for part in value]
    return kind, attributes or value


def seed_all(seed):
    torch.manual_seed(seed), random.seed(seed), np.random.seed(seed)


def random_numbers():
    return torch.rand(()).item(), random.random(), np.random.random()


@contextlib.contextmanager
def installed():
    shmres.torch.install()
    try:
        yield
    finally:
        shmres.torch.uninstall()


def outcome(program, loader_class):
    seed_all(1)
    with warnings.catch_warnings(action="ignore"):
        return described(program(loader_class)), random_numbers()


def assert_like_torch(program):
    """`program` is given a class of loader. The trainer's later random numbers count too."""
    expected = outcome(program, data.DataLoader)
    assert_same(outcome(program, shmres.torch.DataLoader), expected)
    with installed():
        assert_same(outcome(program, data.DataLoader), expected)


def assert_same(ours, theirs):
    """It goes down to the first difference, since the whole may be long."""
    if ours != theirs and isinstance(ours, list | tuple) and isinstance(theirs, list | tuple):
        for pair in zip(ours, theirs, strict=False):
            assert_same(*pair)
    assert ours == theirs
