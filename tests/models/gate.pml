/* The gate and life tokens of one name. Mirrors shmres/store/segment_file.py, attachment.py,
   Resource._open and destroy in resource.py, and is_live in shmres/_core/base/segment.pyx.

   Checks: a resource that is attended or persistent is never taken for stale; a process unlinks
   only the file that it holds; nobody gets a file that is unfinished or has lost its name;
   nobody waits for ever; and unless a process was killed, only a persistent resource is left.

   Leaves out: deadlines, bells, migration, and constructors that raise. Attaching by handle takes
   some of a constructor's steps. A header is read in one step, as it is by one system call. */

#define PROCESSES 3
#define FILES (PROCESSES + 2)  // File 0 means none.
#define me (_pid - 1)

#include "kill.pml"

mtype = { BEGUN, FINISHED, DESTROYED };  // 0 is an empty file.
mtype stage[FILES];
bool persistent[FILES];
byte name;              // the file that it stands for
byte file[PROCESSES];   // the file that each process has open, and its tokens there:
bool gate[PROCESSES], life[PROCESSES];
byte ended;             // only for the checks
bool any_killed;

#define mine file[me]
#define is_linked (name == mine)
#define is_open(f) (file[0] == f || file[1] == f || file[2] == f)
#define held(token, f) \
    (token[0] && file[0] == f || token[1] && file[1] == f || token[2] && file[2] == f)
#define is_kept(f) (stage[f] == FINISHED && persistent[f])
#define in_use(f) (stage[f] == FINISHED && (persistent[f] || held(life, f)))

inline close() {  // It drops the tokens too, as the end of a `with` block or a death does.
    gate[me] = false; life[me] = false; live = false; closed = mine; mine = 0;
    if
    :: closed != name && !is_open(closed) -> stage[closed] = 0; persistent[closed] = false
    :: else
    fi;
    closed = 0
}

inline open_or_create() {
    atomic {
        close();
        if :: name == 0 -> name++; do :: is_open(name) -> name++ :: else -> break od :: else fi;
        mine = name
    }
}

inline take_gate() { atomic { !held(gate, mine) -> gate[me] = true } }
inline unlink() { atomic { assert(is_linked); name = 0 } }

inline is_live() {
    live = held(life, mine); live = stage[mine] != DESTROYED && (live || is_kept(mine))
}

inline destroy() {
    stage[mine] = (stage[mine] == FINISHED -> DESTROYED : stage[mine]);
    if :: is_linked -> unlink() :: else fi
}

inline remove_if_stale() {
    is_live();
    if
    :: !live && is_linked ->
        take_gate(); is_live();
        if :: !live && is_linked -> assert(!in_use(mine)); unlink() :: else fi
    :: else
    fi
}

inline release() { life[me] = false; remove_if_stale() }

inline open() {
    do
    :: open_or_create(); take_gate();
        if
        :: !is_linked
        :: is_linked && stage[mine] == 0 ->  // create
            stage[mine] = BEGUN;
            life[me] = true;
            if :: persistent[mine] = true :: skip fi;
            atomic { assert(is_linked); stage[mine] = FINISHED };
            gate[me] = false;
            break
        :: is_linked && stage[mine] == BEGUN -> destroy()
        :: is_linked && stage[mine] != 0 && me == 1 -> destroy()  // if_exists="replace"
        :: is_linked && (stage[mine] == FINISHED || stage[mine] == DESTROYED) ->
            is_live();
            if
            :: live ->  // attach
                atomic { assert(stage[mine] == FINISHED && is_linked); life[me] = true };
                gate[me] = false;
                if :: persistent[mine] = true :: skip fi;
                break
            :: else -> assert(!in_use(mine)); destroy()
            fi
        fi
    od
}

/* Processes 0 and 1 open the name and leave it, and 1 may replace or destroy the resource.
   Process 2 sweeps, or is a child that 0 forked while it had the life token. */
active [PROCESSES] proctype process() {
    bool live;
    byte closed;
    if
    :: me < 2 ->
        open();
        if :: me == 1 -> take_gate(); destroy(); gate[me] = false :: skip fi;
        release()
    :: atomic { me == 2 -> mine = name };
        if :: mine != 0 -> remove_if_stale() :: else fi
    :: atomic { me == 2 && life[0] -> mine = file[0]; life[me] = true };
        release()
    fi unless { killed(any_killed = true; close()) };
    atomic {
        close(); ended++;
        assert(ended < PROCESSES || any_killed || name == 0 || is_kept(name))
    }
}
