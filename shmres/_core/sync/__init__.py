"""Locks, semaphores, events, barriers and counters."""
