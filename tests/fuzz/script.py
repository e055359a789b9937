"""A fuzzer's input, read as choices of how to damage a value or some bytes."""

import msgpack

ODD_NUMBERS = [0, 1, 2, 3, 64, 255, 4096, 2**20, 2**24, 2**31 - 1, 2**31, 2**32 - 1, 2**32, 2**40]
ODD_NUMBERS += [2**48, 2**60, 2**63 - 1, 2**63, 2**64 - 4096, 2**64 - 2, 2**64 - 1]
ODD_NUMBERS += [0x7FF0 << 48, 0x7FF8 << 48, 0xBFF0 << 48, 0x7FE0 << 48]  # inf, nan, -1.0, 9e307
ODD_VALUES = [None, True, False, -1, -2, -(2**63), 1.5, 1e308, float("nan"), float("inf")]
ODD_VALUES += ["", "x", "\0", "\ud800", b"", b"x", "O", "str", "bytes", "object", "pickle", "U9"]
ODD_VALUES += ["V0", "(2,)i4", "M8[s]", "[", "[('a', 'O')]", "[('a', 'i2', (3,))]", "[" * 300]
ODD_VALUES += [(), (None,), (0,), (-2,), (1,) * 70, (2**40, 2**40), ((),), {}, {"x": 1}]


class Script:
    """Past its end, every choice is the first."""

    def __init__(self, data):
        self._left = data

    def __bool__(self):
        return bool(self._left)

    def take(self, count):
        taken, self._left = self._left[:count], self._left[count:]
        return taken

    def choose(self, options):
        size = 1 if len(options) <= 256 else 2
        return options[int.from_bytes(self.take(size), "little") % len(options)]

    def changed_value(self, whole):
        """Plain data, with one of its parts replaced, removed or doubled."""
        places = list(_places(whole))
        path, old = self.choose(places)
        match self.choose(["number", "odd", "near", "another", "remove", "double", "packed"]):
            case "number":
                new = [self.choose(ODD_NUMBERS)]
            case "near" if isinstance(old, int | float):
                new = [min(max(old + self.choose(range(-128, 128)), -(2**63)), 2**64 - 1)]
            case "near" if isinstance(old, bytes):
                new = [self.changed_bytes(old)]
            case "near" if isinstance(old, str):
                new = [self.changed_bytes(old.encode(errors="replace")).decode(errors="replace")]
            case "another":
                new = [self.choose(places)[1]]
            case "remove" if path:
                new = []
            case "double" if path:
                new = [old, old]
            case "packed":
                new = [self._unpacked()]
            case _:
                new = [self.choose(ODD_VALUES)]
        return replaced(whole, path, new)

    def changed_bytes(self, data):
        """With a number changed, a run cut out or put in, or the end cut off."""
        data, start = bytearray(data), self.choose(range(len(data) + 1))
        match self.choose(["number", "number", "number", "run", "end"]):
            case "number":
                self.change_number(data, start, range(len(data) + 1))
            case "run":
                data[start : start + self.choose(range(17))] = self.take(self.choose(range(17)))
            case "end":
                del data[start:]
        return bytes(data)

    def change_number(self, data, start, others):
        """In place. It may become the number at one of the `others`."""
        size = len(data[start : start + self.choose([4, 8, 1, 2])])
        match self.choose(["odd", "near", "raw", "another"]):
            case "odd":
                number = self.choose(ODD_NUMBERS)
            case "near":
                number = _number_at(data, start, size) + self.choose(range(-16, 16))
            case "raw":
                number = _number_at(self.take(size), 0, size)
            case "another":
                number = _number_at(data, self.choose(others), size)
        data[start : start + size] = (number % 256**size).to_bytes(size, "little")

    def _unpacked(self):
        try:
            return msgpack.unpackb(self.take(self.choose(range(1, 17))), use_list=False)
        except ValueError:
            return None


def pack(value):
    return msgpack.packb(value, unicode_errors="surrogatepass")


def unpack(data):
    return msgpack.unpackb(data, use_list=False, unicode_errors="surrogatepass")


def _number_at(data, start, size):
    return int.from_bytes(data[start : start + size], "little")


def _places(value, path=()):
    yield path, value
    if type(value) in (dict, tuple, list):
        for key, part in value.items() if type(value) is dict else enumerate(value):
            yield from _places(part, (*path, key))


def replaced(value, path, new):
    """A copy in which the part at `path` gives way to the `new` ones."""
    if not path:
        return new[0]
    key = path[0]
    if path[1:]:
        new = [replaced(value[key], path[1:], new)]
    if type(value) is not dict:
        return value[:key] + type(value)(new) + value[key + 1 :]
    others = {name: part for name, part in value.items() if name != key}
    return (value if new else others) | dict(zip([key, f"{key}2"], new, strict=False))
