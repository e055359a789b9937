/* Preloaded, this makes every allocation of shared memory fail as under a cgroup's limit. */
#include <errno.h>

int fallocate64(int fd, int mode, long offset, long size) {
    errno = ENOMEM;
    return -1;
}
