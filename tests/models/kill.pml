/* A body that ends in `unless { killed(...) }` can be killed before any step outside `atomic`. The
   argument is what the kernel then drops. Variables are cleared once they mean nothing, here and in
   the models, only so that there are fewer states to search. */

chan sigkill = [0] of { bit };

#define killed(effects) atomic { sigkill ? _; effects }

/* It may stop, so that it cannot hide a wait that never ends. */
active proctype killer() { do :: sigkill ! 1 :: break od }
