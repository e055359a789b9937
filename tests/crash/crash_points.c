/* Makes a crash point of every store to a segment, and of every system call that changes a file.

   It is preloaded, so the core under test is the very binary that ships. Once armed, segments are
   mapped read-only. A store faults; the handler counts it, opens the page, and has the processor
   run that one instruction and trap, which closes the page again. For x86-64. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <signal.h>
#include <stdint.h>
#include <sys/mman.h>
#include <ucontext.h>
#include <unistd.h>

enum { PAGE = 4096, SINGLE_STEP = 0x100 };

static uint64_t *trace; /* how many points were passed, then the address of the code of each */
static uint64_t trace_capacity, fatal_point;
static void *open_pages[2]; /* One store may straddle two. */
static int open_count;

static void reach_point(uint64_t code) {
    if (!trace) return;
    if (trace[0] == fatal_point) kill(getpid(), SIGKILL);
    if (++trace[0] < trace_capacity) trace[trace[0]] = code;
}

static void before_store(int number, siginfo_t *fault, void *context) {
    greg_t *registers = ((ucontext_t *)context)->uc_mcontext.gregs;
    if (fault->si_code != SEGV_ACCERR || open_count == 2) {
        signal(number, SIG_DFL); /* A real crash. */
        return;
    }
    if (open_count == 0) reach_point(registers[REG_RIP]);
    open_pages[open_count] = (void *)((uintptr_t)fault->si_addr / PAGE * PAGE);
    mprotect(open_pages[open_count++], PAGE, PROT_READ | PROT_WRITE);
    registers[REG_EFL] |= SINGLE_STEP;
}

static void after_store(int number, siginfo_t *trap, void *context) {
    while (open_count) mprotect(open_pages[--open_count], PAGE, PROT_READ);
    ((ucontext_t *)context)->uc_mcontext.gregs[REG_EFL] &= ~SINGLE_STEP;
}

/* Die just before the point with this number, which is also just after the one before it. */
void arm(uint64_t point, uint64_t *buffer, uint64_t capacity) {
    sigaction(SIGSEGV, &(struct sigaction){.sa_sigaction = before_store, .sa_flags = SA_SIGINFO}, 0);
    sigaction(SIGTRAP, &(struct sigaction){.sa_sigaction = after_store, .sa_flags = SA_SIGINFO}, 0);
    fatal_point = point, trace_capacity = capacity, trace = buffer;
}

/* Every argument and result here travels in an integer register, so one signature does for all. */
typedef long Function(long, long, long, long, long, long);

#define WRAP(name, before)                                                            \
    long wrap_##name(long a, long b, long c, long d, long e, long f) __asm__(#name); \
    long wrap_##name(long a, long b, long c, long d, long e, long f) {               \
        static Function *real;                                                        \
        if (!real) real = (Function *)dlsym(RTLD_NEXT, #name);                        \
        before;                                                                       \
        return real(a, b, c, d, e, f);                                                \
    }
#define POINT(name) WRAP(name, reach_point((uintptr_t)wrap_##name))

WRAP(mmap64, if (trace && d & MAP_SHARED) c &= ~PROT_WRITE)
POINT(chmod)
POINT(fallocate64)
POINT(fsync)
POINT(pwrite64)
POINT(rename)
POINT(shm_open)
POINT(shm_unlink)
POINT(unlink)
POINT(write)
