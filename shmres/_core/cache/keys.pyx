"""The one encoding of each key, so that equal keys have equal bytes in every process and release.

A key is a byte for its type, and then an int64, or a 32-bit count of the bytes or keys that follow.
"""

import operator

import numpy as np

from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_FromStringAndSize
from cpython.long cimport PyLong_AsLongLongAndOverflow
from libc.stdint cimport int64_t, uint8_t, uint32_t, uint64_t
from libc.string cimport memcpy

from shmres.errors import InvalidArgumentError


cdef extern from "base/hashing.h" nogil:
    uint64_t hash_bytes "shm_hash_bytes"(const char* data, uint64_t size, uint64_t seed)
    const uint64_t SEED "SHM_GOLDEN"

cdef enum:
    INT, LONG_INT, TEXT, BYTES, TUPLE   # stored, so never renumbered

cdef enum:
    MOST_BYTES = 1 << 20
    MOST_DEPTH = 32

cdef packed struct Number:
    uint8_t code
    int64_t value

cdef packed struct Start:
    uint8_t code
    uint32_t count

cdef tuple INTEGERS = (int, np.integer)
cdef object NUMPY_BOOL = np.bool_


cdef Key key_for(bytes encoded) noexcept:
    """It refers to `encoded`."""
    cdef const char* data = PyBytes_AS_STRING(encoded)
    return Key(data, len(encoded), hash_bytes(data, len(encoded), SEED))


cdef bytes encode_key(key, str label):
    return encode(key, label, MOST_DEPTH)


cdef bytes encode(key, str label, int depth):
    cdef Number number = Number(INT, 0)
    cdef int overflow = 0
    if type(key) is int:
        number.value = PyLong_AsLongLongAndOverflow(key, &overflow)
        if not overflow:
            return PyBytes_FromStringAndSize(<char*>&number, sizeof(number))
        data = key.to_bytes(key.bit_length() // 8 + 1, "little", signed=True)
        return framed(LONG_INT, len(data), data, label)
    if isinstance(key, str):
        data = (<str>key).encode("utf-8", "surrogatepass") if type(key) is str else str.encode(
            key, "utf-8", "surrogatepass")
        return framed(TEXT, len(data), data, label)
    if isinstance(key, bytes):
        return framed(BYTES, len(<bytes>key), <bytes>key, label)
    if isinstance(key, tuple):
        if depth == 0:
            raise InvalidArgumentError(
                f"a key may nest tuples {MOST_DEPTH} deep at most; flatten it [{label}]")
        parts, size = [], 0
        for part in <tuple>key:
            parts.append(encode(part, label, depth - 1))
            if (size := size + len(parts[len(parts) - 1])) > MOST_BYTES:
                break
        return framed(TUPLE, len(parts), b"".join(parts), label)
    if isinstance(key, INTEGERS):
        return encode(int(operator.index(key)), label, depth)
    if type(key) is NUMPY_BOOL:
        return encode(int(key), label, depth)
    raise TypeError(
        f"a key must be an int, str, bytes or a tuple of them, not {type(key).__name__} [{label}]")


cdef bytes framed(uint8_t code, uint32_t count, bytes data, str label):
    cdef Start start = Start(code, count)
    if len(data) > MOST_BYTES:
        raise InvalidArgumentError(
            f"a key may have {MOST_BYTES:,} bytes at most; use a digest of this one [{label}]")
    encoded = PyBytes_FromStringAndSize(NULL, sizeof(start) + len(data))
    memcpy(PyBytes_AS_STRING(encoded), &start, sizeof(start))
    memcpy(PyBytes_AS_STRING(encoded) + sizeof(start), PyBytes_AS_STRING(data), len(data))
    return encoded


cdef list decode_keys(bytes data):
    """Keys that lie end to end. The bytes are not trusted: ValueError if they are no keys."""
    cdef list keys = []
    cdef Py_ssize_t at = 0
    while at < len(data):
        keys.append(decode(data, &at, MOST_DEPTH))
    return keys


cdef object decode(bytes data, Py_ssize_t* at, int depth):
    cdef uint8_t code = take(data, at, 1)[0]
    cdef int64_t number
    cdef uint32_t count
    if code == INT:
        memcpy(&number, take(data, at, sizeof(number)), sizeof(number))
        return number
    memcpy(&count, take(data, at, sizeof(count)), sizeof(count))
    if code == TUPLE and depth:
        return tuple([decode(data, at, depth - 1) for _ in range(count)])
    if code >= TUPLE:
        raise ValueError("a key has an unknown type, or nests too deeply")
    run = PyBytes_FromStringAndSize(take(data, at, count), count)
    if code == LONG_INT:
        return int.from_bytes(run, "little", signed=True)
    return run.decode("utf-8", "surrogatepass") if code == TEXT else run


cdef inline const char* take(bytes data, Py_ssize_t* at, Py_ssize_t size) except NULL:
    if size > len(data) - at[0]:
        raise ValueError("a key is cut short")
    at[0] += size
    return PyBytes_AS_STRING(data) + at[0] - size
