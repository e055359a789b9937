"""A public class takes in the members of its internal bases, so that `help()` shows one class."""

from collections.abc import Sequence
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
                setattr(cls, name, member)
    cls.__bases__ = _remaining_bases(cls, internal)


def _remaining_bases(cls: type, internal: Sequence[type]) -> tuple[type, ...]:
    bases: list[type] = []
    for base in cls.__bases__:
        bases += _remaining_bases(base, internal) if base in internal else [base]
    return tuple(dict.fromkeys(bases))


def _calls_super(member: Any) -> bool:
    return hasattr(member, "__code__") and "__class__" in member.__code__.co_freevars
