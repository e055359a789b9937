/* A variable's snapshots. Mirrors pin in shmres/_core/variable/calls.pyx, and the writers and the
   repair in steps.pyx and state.pyx beside it.

   Checks: for as long as a snapshot is pinned, it holds the committed value of its version, which
   is no older than the call; the current buffer holds the last committed value whenever the lock is
   taken; and the reader does not try again for ever.

   Leaves out: unlocked views, layouts, running out of memory, the reuse of a process's own pin,
   and `was_pinned`, which only spares a buffer. The undo log has one row. The lock is the one that
   lock.pml checks. */

#define CALLS 3
#define BUFFERS 4  // Buffer 0 is the log.
#define GARBAGE 255

#include "kill.pml"

byte version = 1, current = 1;  // With the mode these are `head`, which is one word.
bool copy_on_read;
byte value[BUFFERS], undo_version, undo_value;
byte stamp[BUFFERS] = { 0, 1, 0, 0 };
byte allocated[BUFFERS] = { 0, 1, 0, 0 };
byte pinned;        // the buffer whose token the reader holds
byte holder;        // of the lock
bool damaged;
byte number, new;   // its holder's variables
bool is_free;
byte committed[CALLS + 2];  // only for the checks: each version's value

inline repair() {
    if
    :: undo_version > version -> value[current] = undo_value; undo_version = 0
    :: else
    fi;
    for (number : 1 .. BUFFERS - 1) { stamp[number] = 0 };
    if :: !copy_on_read -> stamp[current] = version :: else fi
}

inline lock() {
    atomic { holder == 0 -> holder = _pid };
    if :: damaged -> repair(); damaged = false :: else fi;
    assert(value[current] == committed[version])
}

inline unlock() { atomic { holder = 0; number = 0; new = 0; is_free = false } }
inline lose_lock() { if :: holder == _pid -> damaged = true; unlock() :: else fi }

inline take_over(buffer) { stamp[buffer] = 0; is_free = pinned != buffer }

inline take_spare() {
    new = 0;
    for (number : 1 .. BUFFERS - 1) {
        if
        :: !allocated[number] -> new = (new -> new : number)
        :: allocated[number] && number != current ->
            take_over(number);
            if :: is_free -> new = number; break :: else fi
        :: else
        fi
    };
    atomic { assert(new != 0); allocated[new] = true; value[new] = GARBAGE }
}

inline trim() {  // It may keep any buffer as a spare.
    for (number : 1 .. BUFFERS - 1) {
        if
        :: allocated[number] && number != current ->
            take_over(number);
            if :: is_free -> allocated[number] = false; value[number] = GARBAGE :: skip fi
        :: else
        fi
    }
}

inline write() {
    take_spare();
    value[new] = mark;
    stamp[new] = (copy_on_read -> 0 : version + 1);
    atomic { version++; current = new; committed[version] = mark };
    trim()
}

inline scatter() {
    undo_version = 0;
    if
    :: !copy_on_read ->  // enable_copy_on_read
        take_over(current);
        if :: is_free -> new = current :: else -> take_spare(); value[new] = value[current] fi;
        atomic { current = new; copy_on_read = true }
    :: else
    fi;
    trim();
    atomic { undo_value = value[current]; undo_version = version + 1 };
    value[current] = mark;
    atomic { version++; committed[version] = mark }
}

inline disable_copy_on_read() { copy_on_read = false; stamp[current] = version }

/* Each call writes a mark of its own. A killed writer's place is taken by another process. */
active proctype writer() {
    byte mark;
    do
    :: atomic { mark < CALLS -> mark++ };
        {
            lock();
            if :: write() :: scatter() :: disable_copy_on_read() fi;
            unlock()
        } unless { killed(lose_lock()) }
    :: else -> break
    od
}

active proctype reader() {
    byte first, buffer, latest, seen;
    do
    :: atomic { copy_on_read -> first = 0 }; break
    :: atomic { !copy_on_read -> first = version; buffer = current };
        pinned = buffer;
        latest = version; seen = stamp[buffer];
        if
        :: first <= seen && seen <= latest ->
            assert(value[buffer] == committed[seen]);  // at any later moment
            break
        :: else -> atomic { pinned = 0; latest = 0; seen = 0 }
        fi;
        if
        :: version == first && current == buffer && !copy_on_read -> lock(); unlock()
        :: else
        fi
    od unless { killed(lose_lock()) };
    atomic { pinned = 0; first = 0; buffer = 0; latest = 0; seen = 0 }
}
