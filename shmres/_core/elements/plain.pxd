cdef bytes encode_plain(value, list buffers, torch)
cdef object decode_plain(const char* data, size_t size, buffers, tensor_in)
