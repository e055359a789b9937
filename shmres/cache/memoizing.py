"""Functions whose results lie in a cache."""

import collections
import copy
import functools
import hashlib
import multiprocessing
import types
import uuid
from collections.abc import Callable
from typing import Any, Generic, ParamSpec, Self, TypeVar

from shmres.cache.naming import StandIn, key_of, look_up, name_of
from shmres.importing import import_module

P = ParamSpec("P")
R = TypeVar("R")

# By module and name. A notebook's cell may run again, with other settings.
_definitions: collections.Counter[tuple[str, str]] = collections.Counter()


class Memoized(StandIn, Generic[P, R]):
    __wrapped__: Callable[P, R]

    def __init__(self, cache: Any, function: Callable[P, R], token: bytes | None = None) -> None:
        functools.update_wrapper(self, function, updated=())
        self.cache, self._given_token, self._own_token = cache, token, uuid.uuid4().bytes
        self._place = getattr(self, "__module__", ""), getattr(self, "__qualname__", "")
        _definitions[self._place] += token is None
        self._definition, self._name = _definitions[self._place], b""

    def __call__(self, *arguments: P.args, **keywords: P.kwargs) -> R:
        # Only now, since a decorator runs before the settings below it are made.
        self._name = self._name or name_of(self.__wrapped__, self._token())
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
        function = _Decorated(self._place) if self._is_a_decorator() else self.__wrapped__
        return Memoized, (self.cache._or_an_empty_one(), function, self._token())

    def _is_a_decorator(self) -> bool:
        return look_up(*self._place) is self

    def _token(self) -> bytes:
        """What its copies have in common. Each process of a job makes a decorator's copy itself."""
        if self._given_token or not self._is_a_decorator():
            return self._given_token or self._own_token
        job = multiprocessing.current_process().authkey  # random, and handed down to children
        which = f"{self._place} {self._definition}".replace("__mp_main__", "__main__")
        return hashlib.sha256(job + which.encode()).digest()


class _Decorated:
    def __init__(self, place: tuple[str, str]) -> None:
        self._place = place

    def __reduce__(self) -> tuple[Any, ...]:
        return _undecorated, self._place


def _undecorated(module: str, name: str) -> Any:
    import_module(module)
    return look_up(module, name).__wrapped__
