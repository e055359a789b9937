"""Functions whose results lie in a cache."""

import copy
import dis
import enum
import functools
import os
import sys
import types
import uuid
from collections.abc import Callable, Iterator
from typing import Any, Generic, ParamSpec, Self, TypeVar

import numpy as np
import xxhash

from shmres.importing import import_module

P = ParamSpec("P")
R = TypeVar("R")


class Memoized(Generic[P, R]):
    __wrapped__: Callable[P, R]

    def __init__(self, cache: Any, function: Callable[P, R], name: bytes | None = None) -> None:
        functools.update_wrapper(self, function, updated=())
        self.cache, self._name = cache, name or _name_of(function)

    def __call__(self, *arguments: P.args, **keywords: P.kwargs) -> R:
        key = self._name, *map(_key, arguments), _key(keywords) if keywords else ()
        compute = functools.partial(self.__wrapped__, *arguments, **keywords)
        result: R = self.cache.get_or_compute(key, compute)
        return result

    def __get__(self, owner: object, cls: type | None = None) -> Any:
        """So that a method's `self` is refused by name, and not left out."""
        return self if owner is None else types.MethodType(self, owner)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        function = copy.deepcopy(self.__wrapped__, memo)
        return self if function is self.__wrapped__ else type(self)(self.cache, function)

    def __reduce__(self) -> tuple[Any, ...]:
        """As a decorator it has taken its function's name. The cache there may be another."""
        place = getattr(self, "__module__", ""), getattr(self, "__qualname__", "")
        function = _Decorated(place) if _look_up(*place) is self else self.__wrapped__
        return Memoized, (self.cache._or_an_empty_one(), function, self._name)


class _Decorated:
    def __init__(self, place: tuple[str, str]) -> None:
        self._place = place

    def __reduce__(self) -> tuple[Any, ...]:
        return _undecorated, self._place


def _undecorated(module: str, name: str) -> Any:
    import_module(module)
    return _look_up(module, name).__wrapped__


def _look_up(module: str, name: str) -> Any:
    found: Any = sys.modules.get(module)
    return functools.reduce(lambda owner, part: getattr(owner, part, None), name.split("."), found)


def _name_of(function: Any) -> bytes:
    """The same in every process, if that can be told. Else only this object's copies have it."""
    try:
        return xxhash.xxh3_128_digest(repr(_description(function)).encode(errors="surrogatepass"))
    except TypeError:
        return uuid.uuid4().bytes


def _description(function: Any) -> Any:
    if type(function) is functools.partial:
        return _description(function.func), _key(function.args), _key(function.keywords)
    is_plain = type(function) is types.FunctionType and not function.__closure__
    is_built_in = isinstance(getattr(function, "__self__", None), types.ModuleType)
    if not (is_plain or is_built_in) or "<" in function.__qualname__:
        raise TypeError("it may hold anything")
    name = function.__module__.replace("__mp_main__", "__main__"), function.__qualname__
    if is_built_in:
        return name
    defaults = _key((function.__defaults__, function.__kwdefaults__))
    return name, defaults, list(_code_of(function.__code__)), _settings_of(function)


def _settings_of(function: Any) -> list[Any]:
    """The constants of its module that it reads, such as a size."""
    steps = list(_steps_of(function.__code__))
    changed = {step.argval for step in steps if step.opname == "STORE_GLOBAL"}
    names = sorted({step.argval for step in steps if step.opname == "LOAD_GLOBAL"} - changed)
    values = map(function.__globals__.get, names)
    return [_key(one) for one in values if isinstance(one, str | int | float | tuple | os.PathLike)]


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


def _key(argument: Any) -> Any:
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
        return cls.__name__, *map(_key, argument)
    if cls is dict:
        return "dict", *map(_key, argument.items())
    raise TypeError(
        f"a memoized function takes text, numbers, paths, None, and tuples, lists and dicts of "
        f"them, not this {cls.__name__}; pass what names it, memoize a bound method, or use "
        f"get_or_compute with a key"
    )
