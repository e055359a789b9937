"""A public class takes in the members of its internal bases, so that `help()` shows one class."""

import functools
from collections.abc import Sequence
from types import FunctionType
from typing import Any


def flatten(cls: type, internal: Sequence[type]) -> None:
    """`internal` are bases of `cls`, nearest first. Afterwards it no longer derives from them."""
    for base in internal:
        for name, member in vars(base).items():
            if _calls_super(member) or _calls_super(vars(cls).get(name)):
                raise TypeError(
                    f"{cls.__name__}.{name} cannot use super(), since {base.__name__} will not "
                    f"be among its bases; name the class whose method it means"
                )
            if name not in vars(cls) and name not in ("__dict__", "__weakref__"):
                setattr(cls, name, _as_member_of(cls, member))
    cls.__bases__ = _remaining_bases(cls, internal)


def _as_member_of(cls: type, member: Any) -> Any:
    """A copy of a method, so that Python's errors about its arguments name the public class."""
    if not isinstance(member, FunctionType):
        return member
    method = FunctionType(
        member.__code__, member.__globals__, None, member.__defaults__, member.__closure__
    )
    for attribute in (*functools.WRAPPER_ASSIGNMENTS, "__kwdefaults__", "__dict__"):
        setattr(method, attribute, getattr(member, attribute))
    method.__qualname__ = f"{cls.__qualname__}.{member.__name__}"
    return method


def _remaining_bases(cls: type, internal: Sequence[type]) -> tuple[type, ...]:
    bases: list[type] = []
    for base in cls.__bases__:
        bases += _remaining_bases(base, internal) if base in internal else [base]
    return tuple(dict.fromkeys(bases))


def _calls_super(member: Any) -> bool:
    return hasattr(member, "__code__") and "__class__" in member.__code__.co_freevars
