"""The compiled core: whatever needs atomics, the lock or speed."""
