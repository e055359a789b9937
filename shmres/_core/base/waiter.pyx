"""Calls that an event loop awaits.

Such a call is given a Waiter as its timeout. Where it would sleep, it leaves its ticket with the
Waiter and raises Parked. It is made again once the ticket's bell has rung, and takes the ticket
back. So it keeps its place in line, and takes nothing while its task is suspended.

A loop cannot sleep on a bell. It listens to its Waker, a socket that the ticket names.
"""

import os

from cpython.exc cimport PyErr_SetFromErrno
from libc.errno cimport EADDRINUSE, errno
from libc.stdio cimport snprintf
from posix.unistd cimport close

from shmres._core.base.line cimport ASLEEP, LISTENING, RUNG, line_length
from shmres._core.base.segment cimport rejoin_after_fork
from shmres._core.base.system cimport add64, load32, now, replace32, wake_all


cdef extern from "<sys/socket.h>" nogil:
    enum: AF_UNIX, SOCK_CLOEXEC, SOCK_DGRAM, SOCK_NONBLOCK
    struct sockaddr
    int socket(int domain, int kind, int protocol)
    int bind(int fd, const sockaddr* address, unsigned int size)
    ssize_t sendto(int fd, const void* data, size_t size, int flags, const sockaddr* address,
                   unsigned int address_size)
    ssize_t recv(int fd, void* data, size_t size, int flags)

cdef extern from "<sys/un.h>" nogil:
    struct sockaddr_un:
        unsigned short sun_family
        char[108] sun_path

cdef enum:
    MOST_DRAINED = 64


class Parked(BaseException):
    """The call cannot go on yet. Make it again, with the same Waiter."""


cdef class Waiter:
    def __init__(self, int64_t deadline):
        self.deadline = deadline

    @property
    def has_ticket(self):
        return self.ticket != 0

    @property
    def is_locked_out(self):
        return self.locked_out_at != 0

    def sees_tickets_to_spare(self):
        """Whether it stands in a line that is less than half full."""
        return self.ticket != 0 and line_length(self.line) < self.line.limit // 2

    def listen(self, Waker waker):
        """Have `waker` told when the bell rings. False if it has rung already."""
        cdef Ticket* ticket = &self.line.tickets[self.ticket]
        ticket.waker = waker.number
        return replace32(&ticket.bell, LISTENING, ASLEEP)

    def has_rung(self):
        return load32(&self.line.tickets[self.ticket].bell) == RUNG

    def leave(self):
        """Give up its place, if it still has one."""
        if self.ticket:
            self.owner.stop_waiting(self)

    cdef void begin_try(self, owner) noexcept:
        self.owner, self.may_spin = owner, True

    cdef uint32_t hand_back_ticket(self) except? 0:
        """0 in a forked child, since the ticket is its parent's."""
        rejoin_after_fork(self.segment)
        cdef uint32_t ticket = self.ticket if self.member == self.segment.member else 0
        self.ticket = 0
        if ticket:
            add64(&self.line.waited, now() - self.parked_at)
        return ticket


cdef class Waker:
    """A socket in the abstract namespace, which leaves nothing behind when its process dies."""

    cdef readonly int fd
    cdef uint32_t number

    def __cinit__(self):
        cdef sockaddr_un address
        if (fd := new_socket()) < 0:
            self.fd = -1
            PyErr_SetFromErrno(OSError)
        self.fd = fd
        while True:
            self.number = int.from_bytes(os.urandom(4)) or 1
            if bind(self.fd, <sockaddr*>&address, set_address(&address, self.number)) == 0:
                return
            if errno != EADDRINUSE:
                PyErr_SetFromErrno(OSError)

    def __dealloc__(self):
        close(self.fd)

    def drain(self):
        for _ in range(MOST_DRAINED):
            if recv(self.fd, NULL, 0, 0) < 0:
                break


cdef void wake(Ticket* ticket) noexcept nogil:
    """Wake whoever sleeps on a bell that was just rung. If this fails, its nap ends the sleep."""
    cdef uint32_t number = load32(&ticket.waker)
    cdef sockaddr_un address
    if not number:
        wake_all(&ticket.bell)
    elif (fd := new_socket()) >= 0:
        sendto(fd, "", 0, 0, <sockaddr*>&address, set_address(&address, number))
        close(fd)


cdef inline int new_socket() noexcept nogil:
    return socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0)


cdef inline unsigned int set_address(sockaddr_un* address, uint32_t number) noexcept nogil:
    """Returns its size."""
    address.sun_family, address.sun_path[0] = AF_UNIX, 0
    return sizeof(address.sun_family) + 1 + snprintf(
        &address.sun_path[1], sizeof(address.sun_path) - 1, "shmres-%08x", number)
