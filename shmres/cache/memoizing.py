"""Functions whose results lie in a cache."""

import copy
import functools
import types
import uuid
from collections.abc import Callable
from typing import Any, Generic, ParamSpec, Self, TypeVar

from shmres.cache.naming import StandIn, key_of, look_up, name_of
from shmres.importing import import_module

P = ParamSpec("P")
R = TypeVar("R")


class Memoized(StandIn, Generic[P, R]):
    __wrapped__: Callable[P, R]

    def __init__(self, cache: Any, function: Callable[P, R], name: bytes | None = None) -> None:
        functools.update_wrapper(self, function, updated=())
        self.cache, self._found_name, self._private_name = cache, name, uuid.uuid4().bytes

    @property
    def _name(self) -> bytes:
        """Found at the first call, since a decorator runs before the settings below it are made."""
        if not self._found_name:
            self._found_name = name_of(self.__wrapped__) or self._private_name
        return self._found_name

    def __call__(self, *arguments: P.args, **keywords: P.kwargs) -> R:
        key = self._name, *map(key_of, arguments), key_of(keywords) if keywords else ()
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
        function = _Decorated(place) if look_up(*place) is self else self.__wrapped__
        return Memoized, (self.cache._or_an_empty_one(), function, self._name)


class _Decorated:
    def __init__(self, place: tuple[str, str]) -> None:
        self._place = place

    def __reduce__(self) -> tuple[Any, ...]:
        return _undecorated, self._place


def _undecorated(module: str, name: str) -> Any:
    import_module(module)
    return look_up(module, name).__wrapped__
