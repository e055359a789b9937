/* The leases on a loader's arena. Mirrors shmres/_core/loader/writer.pyx and reader.pyx, and the
   order of messages in shmres/loader/workers/worker_pool.py.

   Checks: a batch stays whole from its reply until the trainer, and a child that it forked, have
   let go of it; the worker hears only of blocks that it has lent; and once the worker is dead and
   nothing is viewed, the arena holds no memory.

   Leaves out: sizes, so that any spare block may suit, go stale, or be freed instead of returned;
   batches of several arrays; and a second fork. A queue delivers a message whole or not at all.
   The trainer may stop for ever after any step, which is all that its death means to the others. */

#define BATCHES 3
#define BLOCKS 4  // Offsets are never used again, and one batch may need two blocks.
#define GARBAGE 255
#define DEATH 255
#define bit(block) (1 << block)
#define has(set, block) ((set & bit(block)) != 0)

#include "kill.pml"

byte memory[BLOCKS];  // the number of the batch that a block holds, or 0 for a hole
chan orders = [2] of { byte, byte };       // the sets of blocks returned and freed
chan replies = [3] of { byte, byte };      // a block and its batch
bool worker_is_dead, child_lives;
byte viewed[BLOCKS], child_views[BLOCKS];  // the batch that each expects there

inline choose(block, set) {
    if
    :: has(set, 0) -> block = 0
    :: has(set, 1) -> block = 1
    :: has(set, 2) -> block = 2
    :: has(set, 3) -> block = 3
    fi
}

inline find_block() {
    atomic {
        if
        :: choose(block, spare); spare = spare & ~bit(block)
        :: end < BLOCKS -> block = end; end++
        fi
    };
    memory[block] = GARBAGE
}

active proctype worker() {
    byte batch, block, stale, end, spare, lent, returned, freed;
    byte kept;  // the block of an array that the dataset's code still refers to
end_of_orders:
    do
    :: atomic {
            orders ? returned, freed;  // hear
            assert(((returned | freed) & ~lent) == 0);
            lent = lent & ~(returned | freed); spare = spare | returned;
            returned = 0; freed = 0; batch++
        };
        if
        :: atomic { choose(block, kept); memory[block] = GARBAGE };  // That code writes to it,
            if :: spare = spare | kept; kept = 0 :: skip fi          // and may then drop it.
        :: skip
        fi;
        find_block(); memory[block] = batch;
        if
        :: kept == 0 && end <= batch -> kept = bit(block);
            find_block(); memory[block] = batch  // unshared
        :: skip
        fi;
        lent = lent | bit(block);
        if
        :: atomic {  // free_stale_blocks
                choose(stale, spare); spare = spare & ~bit(stale); memory[stale] = 0; stale = 0
            }
        :: skip
        fi;
        replies ! block, batch
    od unless {
        killed(worker_is_dead = true; batch = 0; block = 0; end = 0; spare = 0; lent = 0; kept = 0)
    }
}

inline free() { memory[block] = 0; freed = freed | bit(block) }

active proctype trainer() {
    byte block, batch, sent, owed, returned, freed, leased, forked, awaiting;
    bool has_forked, is_lost, is_closed;
end_of_batches:
    do
    :: atomic { !is_closed && sent < BATCHES && owed < 2 ->  // send, with the news
            orders ! returned, freed; returned = 0; freed = 0; sent++; owed++ }
    :: atomic { worker_is_dead && !is_lost -> replies ! DEATH, 0; is_lost = true }  // watch
    :: atomic { replies ? block, batch;
            if
            :: block == DEATH ->  // close
                for (block : 0 .. BLOCKS - 1) {
                    if :: !has((leased | forked), block) -> memory[block] = 0 :: else fi
                };
                is_closed = true
            :: else -> leased = leased | bit(block); viewed[block] = batch; owed--
            fi;
            block = 0; batch = 0 }
    :: atomic { choose(block, leased);  // take_back
            assert(memory[block] == viewed[block]);
            leased = leased & ~bit(block); viewed[block] = 0;
            if
            :: !is_closed && !has(forked, block) -> returned = returned | bit(block)
            :: has(forked, block) && child_lives -> awaiting = awaiting | bit(block)
            :: !(has(forked, block) && child_lives) -> free()
            fi;
            block = 0 }
    :: atomic { !has_forked && leased != 0 ->  // before_fork
            has_forked = true; forked = leased; child_lives = true;
            for (block : 0 .. BLOCKS - 1) { child_views[block] = viewed[block] };
            block = 0 }
    :: atomic { awaiting != 0 && !child_lives ->  // free_after_children
            choose(block, awaiting); awaiting = awaiting & ~bit(block); free(); block = 0 }
    :: is_closed && leased == 0 && awaiting == 0 -> break
    od;
    assert(memory[0] + memory[1] + memory[2] + memory[3] == 0)
}

active proctype child() {
    byte block;
end_without_a_fork:
    atomic {  // It looks at any one moment, and then exits or is killed.
        child_lives;
        for (block : 0 .. BLOCKS - 1) {
            assert(child_views[block] == 0 || memory[block] == child_views[block]);
            child_views[block] = 0
        };
        child_lives = false
    }
}
