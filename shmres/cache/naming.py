"""The keys of memoized calls: a name for the function, and one for each argument."""

import builtins
import contextlib
import dis
import enum
import functools
import importlib.util
import inspect
import itertools
import os
import sys
import types
from collections.abc import Iterator
from typing import Any

import numpy as np
import xxhash

_NONE = object()  # in place of what is not there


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


def name_of(function: Any, token: bytes) -> bytes:
    """The same in every program where it does the same. If that cannot be told, it has `token`."""
    survey = _Survey(function)
    text = repr((survey.describe(function), survey.is_whole or token))
    return xxhash.xxh3_128_digest(text.encode(errors="surrogatepass"))


def look_up(module: str, name: str) -> Any:
    found: Any = sys.modules.get(module)
    return functools.reduce(lambda owner, part: getattr(owner, part, None), name.split("."), found)


class _Survey:
    """Describes a function by its code and by what that reads. It runs none of the user's."""

    def __init__(self, function: Any) -> None:
        while isinstance(function, functools.partial | StandIn):
            function = function.__wrapped__ if isinstance(function, StandIn) else function.func
        self._own_package = _package_of(getattr(function, "__module__", None) or "")
        self._seen: list[Any] = []
        self.is_whole = True

    def describe(self, value: Any) -> Any:
        if type(value) is functools.partial:
            return self.describe(value.func), self._plain(value.args), self._plain(value.keywords)
        if isinstance(value, StandIn):
            return self.describe(value.__wrapped__)
        if isinstance(value, type | np.ufunc | types.FunctionType | types.BuiltinFunctionType):
            module, name = getattr(value, "__module__", None) or "", value.__name__
            is_named = look_up(module, name) is value and value not in (globals, eval, exec)
            if is_named and self._is_library(module):
                return "library", module, name
        return self._function(value) if type(value) is types.FunctionType else self._plain(value)

    def _plain(self, value: Any) -> Any:
        try:
            return key_of(value)
        except (TypeError, RecursionError):
            return self._unknown()

    def _unknown(self) -> str:
        self.is_whole = False
        return "unknown"

    def _function(self, function: types.FunctionType) -> Any:
        if function in self._seen:
            return "again", self._seen.index(function)
        self._seen.append(function)
        return (
            function.__qualname__,
            function.__closure__ and self._unknown(),
            self._plain((function.__defaults__, function.__kwdefaults__)),
            list(_code_of(function.__code__)),
            list(self._read_by(function)),
        )

    def _read_by(self, function: types.FunctionType) -> Iterator[Any]:
        """What it reads from its module, such as `args.size` or a helper."""
        steps = [step for step in _steps_of(function.__code__) if step.opname != "EXTENDED_ARG"]
        scope = vars(builtins) | function.__globals__
        for place, step in enumerate(steps):
            if step.opname == "IMPORT_NAME":
                is_relative = steps[place - 2].argval
                yield self._unknown() if is_relative or not self._is_library(step.argval) else None
            elif step.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
                dotted = itertools.takewhile(_reads_an_attribute, steps[place + 1 :])
                yield self._attribute(scope.get(step.argval, _NONE), [one.argval for one in dotted])

    def _attribute(self, value: Any, names: list[str]) -> Any:
        """Of `value.a.b`. Of a library's attributes, only the plain ones may change."""
        library = None
        for name in names:
            found = inspect.getattr_static(value, name, _NONE)
            if isinstance(found, types.MemberDescriptorType) and not isinstance(value, type):
                found = getattr(value, name, _NONE)  # a slot
            if isinstance(value, types.ModuleType | type):
                home = value.__module__ if isinstance(value, type) else value.__name__
                library = (home, value.__name__) if self._is_library(home) else library
            elif not library and (callable(found) or hasattr(type(found), "__get__")):
                # A method may read all of its object, and the user's own may read anything.
                is_code = isinstance(found, property | types.FunctionType)
                is_users = is_code and not self._is_library(type(value).__module__)
                return self._plain(value), is_users and self._unknown()
            value = found
        if not library:
            return self.describe(value)
        with contextlib.suppress(TypeError):
            return library, key_of(value)
        return library

    def _is_library(self, module: str) -> bool:
        """We take those not to change. The function's own package may be installed like one."""
        if (package := _package_of(module)) in sys.stdlib_module_names:
            return True
        try:
            spec = package != self._own_package and importlib.util.find_spec(package)
        except ValueError:  # as for a script
            return False
        return "-packages/" in ((spec and spec.origin) or "")


def _package_of(module: str) -> str:
    return module.partition(".")[0]


def _reads_an_attribute(step: dis.Instruction) -> bool:
    return step.opname in ("LOAD_ATTR", "LOAD_METHOD")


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
