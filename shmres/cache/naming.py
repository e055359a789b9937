"""The keys of memoized calls: a name for the function, and one for each argument."""

import builtins
import contextlib
import dis
import enum
import functools
import importlib.util
import itertools
import os
import sys
import types
from collections.abc import Iterator
from typing import Any

import numpy as np
import xxhash


class StandIn:
    """It gives what the function that it wraps would give."""

    __wrapped__: Any


def key_of(argument: Any) -> Any:
    """Values that a function could tell apart, as 1 and True, have different keys."""
    cls = type(argument)
    if cls in (str, int, bytes):
        return argument
    if isinstance(argument, os.PathLike):
        return "path", os.fspath(argument), "" if os.path.isabs(argument) else os.getcwd()
    if isinstance(argument, np.generic):
        return argument.dtype.str, argument.tobytes()
    if argument is None or isinstance(argument, bool | float | complex | enum.Enum):
        return cls.__name__, repr(argument)
    if isinstance(argument, tuple) or cls is list:
        return cls.__name__, *map(key_of, argument)
    if cls is dict:
        return "dict", *map(key_of, argument.items())
    raise TypeError(
        f"a memoized function takes text, numbers, paths, None, and tuples, lists and dicts of "
        f"them, not this {cls.__name__}; pass what names it, memoize a bound method, or use "
        f"get_or_compute with a key"
    )


def name_of(function: Any) -> bytes | None:
    """The same in every program where it does the same, or None if that cannot be told."""
    try:
        description = _description(function, [])
    except (TypeError, RecursionError):
        return None
    return xxhash.xxh3_128_digest(repr(description).encode(errors="surrogatepass"))


def look_up(module: str, name: str) -> Any:
    found: Any = sys.modules.get(module)
    return functools.reduce(lambda owner, part: getattr(owner, part, None), name.split("."), found)


def _description(value: Any, seen: list[Any]) -> Any:
    """It raises TypeError for a value that may hold anything."""
    if not callable(value):
        return key_of(value)
    if type(value) is functools.partial:
        return _description(value.func, seen), key_of(value.args), key_of(value.keywords)
    module, name = getattr(value, "__module__", None) or "", getattr(value, "__name__", "")
    if look_up(module, name) is value and _is_installed(module):
        return "installed", module, name
    if isinstance(value, StandIn):
        return _description(value.__wrapped__, seen)
    if type(value) is not types.FunctionType or value.__closure__ or "<" in value.__qualname__:
        raise TypeError("it may hold anything")
    if value in seen:
        return "again", seen.index(value)
    seen.append(value)
    return (
        module.replace("__mp_main__", "__main__"),
        value.__qualname__,
        key_of((value.__defaults__, value.__kwdefaults__)),
        list(_code_of(value.__code__)),
        list(_read_by(value, seen)),
    )


def _read_by(function: types.FunctionType, seen: list[Any]) -> Iterator[Any]:
    """What it reads from its module, such as `args.size` or a helper."""
    steps = [step for step in _steps_of(function.__code__) if step.opname != "EXTENDED_ARG"]
    its_own = {step.argval for step in steps if step.opname == "STORE_GLOBAL"}
    scope = vars(builtins) | function.__globals__
    for place, step in enumerate(steps):
        if step.opname == "IMPORT_NAME" and not _is_installed(step.argval):
            raise TypeError("that module may hold anything")
        if step.opname in ("LOAD_GLOBAL", "LOAD_NAME") and step.argval not in its_own:
            dotted = itertools.takewhile(_reads_an_attribute, steps[place + 1 :])
            value = scope.get(step.argval, object())
            yield _attribute_of(value, [one.argval for one in dotted], seen)


def _attribute_of(value: Any, names: list[str], seen: list[Any]) -> Any:
    """The description of `value.a.b`. Of a library's attributes, only the plain ones may change."""
    library = None
    for name in names:
        with contextlib.suppress(TypeError):
            return key_of(value)  # as for `SIZES.get`
        if isinstance(value, types.ModuleType | type) and _is_installed(home := _home_of(value)):
            library = home, value.__name__
        value = getattr(value, name, object())
    if not library:
        return _description(value, seen)
    with contextlib.suppress(TypeError):
        return library, key_of(value)
    return library


def _home_of(value: types.ModuleType | type) -> str:
    return value.__module__ if isinstance(value, type) else value.__name__


def _reads_an_attribute(step: dis.Instruction) -> bool:
    return step.opname in ("LOAD_ATTR", "LOAD_METHOD")


def _is_installed(module: str) -> bool:
    """Whether it is Python's or a library's, which we take not to change."""
    package = module.partition(".")[0]
    if package in sys.stdlib_module_names:
        return True
    try:
        spec = importlib.util.find_spec(package)
    except ValueError:  # as for a script
        return False
    return "-packages/" in ((spec and spec.origin) or "")


def _steps_of(code: types.CodeType) -> Iterator[dis.Instruction]:
    """With those of its comprehensions, lambdas and inner functions."""
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _steps_of(constant)


def _code_of(code: types.CodeType) -> Iterator[Any]:
    """So that one that was edited, or is another script's, does not get these results."""
    yield code.co_code, code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _code_of(constant)
        else:
            yield sorted(map(repr, constant)) if isinstance(constant, frozenset) else constant
