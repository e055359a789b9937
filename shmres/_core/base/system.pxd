from libc.stdint cimport int64_t, uint8_t, uint32_t, uint64_t


cdef extern from "base/system.h" nogil:
    uint32_t load32 "shm_load"(const uint32_t* address)
    uint64_t load64 "shm_load"(const uint64_t* address)
    void commit8 "shm_commit"(uint8_t* address, uint8_t value)
    void commit32 "shm_commit"(uint32_t* address, uint32_t value)
    void commit64 "shm_commit"(uint64_t* address, uint64_t value)
    uint8_t exchange8 "shm_exchange"(uint8_t* address, uint8_t value)
    uint32_t exchange32 "shm_exchange"(uint32_t* address, uint32_t value)
    uint64_t add64 "shm_add"(uint64_t* address, uint64_t value)
    uint32_t set_bits "shm_set_bits"(uint32_t* address, uint32_t bits)
    uint32_t clear_bits "shm_clear_bits"(uint32_t* address, uint32_t bits)
    uint32_t increment32 "shm_increment"(uint32_t* address)
    bint replace32 "shm_replace"(uint32_t* address, uint32_t expected, uint32_t value)
    bint replace64 "shm_replace64"(int64_t* address, int64_t expected, int64_t value)
    void fence "shm_fence"()
    void relax "shm_relax"()
    void prefetch "shm_prefetch"(const void* address)
    void prefetch_range "shm_prefetch_range"(const char* data, size_t size)
    void stream "shm_stream"(char* to, const char* source, size_t size)
    void finish_streaming "shm_finish_streaming"()
    int bit_length "shm_bit_length"(uint64_t value)
    int64_t now "shm_now"()
    void sleep_while "shm_sleep_while"(uint32_t* word, uint32_t value, int64_t nanoseconds)
    bint sleep_in_group "shm_sleep_in_group"(uint32_t* word, uint32_t value, uint32_t group,
                                             int64_t end)
    bint wake_first "shm_wake_first"(uint32_t* word, uint32_t group)
    void wake_all "shm_wake_all"(uint32_t* word)


cdef enum:
    HUGE_PAGE = 2 << 20
    LONG_COPY = 32768   # from this many bytes on, a copy is worth letting other threads run


cdef inline uint64_t round_up(uint64_t value, uint64_t multiple) noexcept nogil:
    return (value + multiple - 1) // multiple * multiple
