cdef bytes encode_plain(value)
cdef object decode_plain(bytes data)
