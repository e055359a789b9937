"""On the PYTHONPATH of a program that `shmres run` starts."""
