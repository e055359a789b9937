/* The lock's takeover. Mirrors shmres/_core/base/lock.pyx, and repair_and_step in call.pyx.

   Checks: no two live members are inside at once; no step sees what a dead member left half done;
   and nobody goes on waiting unless a live member holds the lock.

   Leaves out: deadlines, and the hints in `sleepers`, which decide only whom to wake and whether to
   hand over. Here any such choice can be made, and any wake-up can be lost. */

#define MEMBERS 3
#define NOBODY (MEMBERS + 1)
#define me _pid

#include "kill.pml"

byte holder;
bool damaged;
bool dead[NOBODY + 1];  // The kernel has dropped this member's token.
bool half_done;         // what the lock guards
byte inside;            // only for the checks

#define is_alive(member) (member != NOBODY && !dead[member])
#define replace(expected, value) atomic { holder == expected -> holder = value }

inline lock() {
    do
    :: replace(0, me); break       // spin_for
    :: replace(NOBODY, me); break  // sleep_for, if it was woken
    :: atomic { holder != 0 -> seen = holder };  // take_from_the_dead, if it was not
        if
        :: is_alive(seen) ->
progress_lies_with_the_holder:
            skip
        :: else ->
            if
            :: replace(seen, me);
                if :: seen != NOBODY -> damaged = true :: else fi;
                break
            :: else
            fi
        fi;
        seen = 0
    od
}

inline unlock() {
    if
    :: holder = 0
    :: holder = NOBODY;  // hand_over, which takes it back if it wakes nobody
        if :: replace(NOBODY, 0) :: skip fi
    fi
}

active [MEMBERS] proctype member() {
    byte seen, calls = 2;
    do
    :: calls > 0 ->
        lock();
        atomic { assert(inside == 0 || dead[inside]); inside = me; seen = 0 };
        if
        :: damaged -> half_done = false; damaged = false  // repair
        :: else
        fi;
        atomic { assert(!half_done); half_done = true };
        atomic { half_done = false; inside = 0; calls-- };
        unlock()
    :: else -> break
    od unless { killed(dead[me] = true; seen = 0; calls = 0) }
}
