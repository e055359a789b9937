"""Values as text that JSON keeps exactly, with whatever is not plain data set apart."""

import binascii
from collections.abc import Callable, Sequence
from typing import Any

import msgpack

_TUPLE, _INTEGER, _APART = range(3)
_TUPLE_MARK = msgpack.ExtType(_TUPLE, b"")


class Apart:
    """A value that is to stay as it is, beside the text."""

    __slots__ = ("value",)

    def __init__(self, value: Any) -> None:
        self.value = value


def as_plain(key: Any) -> Any:
    """A key with numpy's and torch's numbers as Python's; or None, if it is of another kind."""
    if type(key) in (list, tuple):
        parts = type(key)(map(as_plain, key))
        return None if None in parts else parts
    if hasattr(key, "tolist"):
        return as_plain(key.tolist())
    return key if type(key) in (int, str, bytes, float, bool) else None


def pack(value: Any, simplify: Callable[[Any], Any] = lambda one: one) -> tuple[Any, ...]:
    """The text, and then the values apart. `simplify` gets any that is not of a built-in type."""
    apart: list[Any] = []
    numbers: dict[int, int] = {}

    def reduce(one: Any) -> Any:
        if type(one) is tuple:
            return [_TUPLE_MARK, *one]
        if type(one) is int:
            return msgpack.ExtType(_INTEGER, one.to_bytes(one.bit_length() // 8 + 1, signed=True))
        if type(one) is Apart:
            one = one.value
        elif (simpler := simplify(one)) is not one:
            return simpler
        if (number := numbers.setdefault(id(one), len(apart))) == len(apart):
            apart.append(one)
        return msgpack.ExtType(_APART, number.to_bytes(4))

    data = msgpack.packb(value, default=reduce, strict_types=True, unicode_errors="surrogatepass")
    return binascii.b2a_base64(data, newline=False).decode(), *apart


def unpack(packed: Sequence[Any]) -> Any:
    text, *apart = packed

    def extension(code: int, data: bytes) -> Any:
        if code == _TUPLE:
            return _TUPLE_MARK
        number = int.from_bytes(data, signed=True)
        return number if code == _INTEGER else apart[number]

    return msgpack.unpackb(
        binascii.a2b_base64(text),
        ext_hook=extension,
        list_hook=lambda items: tuple(items[1:]) if items and items[0] is _TUPLE_MARK else items,
        strict_map_key=False,
        unicode_errors="surrogatepass",
    )
