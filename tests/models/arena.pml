/* The blocks of an arena. Mirrors lender.pyx, borrower.pyx and forks.pyx in shmres/_core/arena/, and
   the order of messages in shmres/workers/. The worker lends, and its parent borrows.

   Checks: a batch stays whole from its reply until the parent, and a child that it forked, have
   let go of it; the worker gets back only blocks that it has lent; and once the worker is dead and
   nothing is viewed, the arena holds no memory.

   Leaves out: sizes, so that any spare block may suit, be needless, or be freed instead of returned;
   a full ring; batches of several arrays; and a second fork. A queue delivers a message whole or not
   at all. The parent may stop for ever after any step, which is all that its death means here. */

#define BATCHES 3
#define BLOCKS 4  // One batch may need two.
#define ALL 15
#define GARBAGE 255
#define DEATH 255
#define bit(block) (1 << block)
#define has(set, block) ((set & bit(block)) != 0)

#include "kill.pml"

byte memory[BLOCKS];  // the number of the batch that a block holds, or 0 for a hole
byte asked;                                // messages that the worker has yet to take
chan ring = [BLOCKS] of { byte, bool };    // a block, and whether it has been emptied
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

inline take_returns() {
    do
    :: atomic {
            ring ? other, is_emptied;
            assert(has(lent, other));
            lent = lent & ~bit(other);
            if :: is_emptied -> vacant = vacant | bit(other) :: else -> spare = spare | bit(other) fi;
            other = 0; is_emptied = false
        }
    :: empty(ring) -> break
    od
}

inline find_block() {
    take_returns();
    atomic {
        if
        :: choose(block, spare); spare = spare & ~bit(block)
        :: vacant != 0 ->  // The lowest stands for any.
            block = 0;
            do :: has(vacant, block) -> break :: else -> block++ od;
            vacant = vacant & ~bit(block)
        fi
    };
    memory[block] = GARBAGE
}

active proctype worker() {
    byte batch, block, other, spare, lent, vacant = ALL;
    byte kept;  // the block of an array that the dataset's code still refers to
    bool is_emptied, has_kept;
end_of_messages:
    do
    :: atomic { asked > 0 -> asked--; batch++ };
        if
        :: atomic { choose(other, kept); memory[other] = GARBAGE; other = 0 };  // That code writes,
            if :: spare = spare | kept; kept = 0 :: skip fi                     // and may drop it.
        :: skip
        fi;
        find_block(); memory[block] = batch;
        if
        :: !has_kept -> kept = bit(block); has_kept = true;
            find_block(); memory[block] = batch  // unshared
        :: skip
        fi;
        atomic { lent = lent | bit(block); replies ! block, batch; block = 0 }
    :: nempty(ring) -> take_returns()  // free_spares, and the end of frame
    :: atomic {
            choose(other, spare); spare = spare & ~bit(other);
            memory[other] = 0; vacant = vacant | bit(other); other = 0
        }
    od unless {
        killed(worker_is_dead = true; batch = 0; block = 0; spare = 0; lent = 0; vacant = 0;
               kept = 0; has_kept = false)
    }
}

inline give(is_emptied) { if :: !is_closed -> ring ! block, is_emptied :: else fi }

active proctype parent() {
    byte block, batch, sent, owed, leased, forked, awaiting, unwanted;
    bool has_forked, is_lost, is_closed;
end_of_batches:
    do
    :: atomic { !is_closed && sent < BATCHES && owed < 2 -> asked++; sent++; owed++ }  // send
    :: atomic { worker_is_dead && !is_lost -> replies ! DEATH, 0; is_lost = true }     // watch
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
            :: !is_closed && !has(forked, block) -> give(false)
            :: has(forked, block) && child_lives -> awaiting = awaiting | bit(block)
            :: !(has(forked, block) && child_lives) -> unwanted = unwanted | bit(block)
            fi;
            block = 0 }
    :: atomic { choose(block, unwanted);  // free
            unwanted = unwanted & ~bit(block); forked = forked & ~bit(block) };
        memory[block] = 0; give(true);
        block = 0
    :: atomic { !has_forked && leased != 0 ->  // before_fork
            has_forked = true; forked = leased; child_lives = true;
            for (block : 0 .. BLOCKS - 1) { child_views[block] = viewed[block] };
            block = 0 }
    :: atomic { awaiting != 0 && !child_lives ->  // free_what_children_have_left
            unwanted = unwanted | awaiting; awaiting = 0 }
    :: is_closed && (leased | awaiting | unwanted) == 0 -> break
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
