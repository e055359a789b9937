/* Preloaded, this stands in for a kernel such as gVisor's: fallocate allocates, and does no more. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <stdint.h>

int fallocate64(int fd, int mode, int64_t offset, int64_t size) {
    int (*allocate)(int, int, int64_t, int64_t) = dlsym(RTLD_NEXT, "fallocate64");
    if (mode != 0) {
        errno = EOPNOTSUPP;
        return -1;
    }
    return allocate(fd, mode, offset, size);
}

int fallocate(int, int, int64_t, int64_t) __attribute__((alias("fallocate64")));
