from shmres._core.cache.state cimport Key


cdef bytes encode_key(key, str label)
cdef list decode_keys(bytes data)
cdef Key key_for(bytes encoded) noexcept
