"""A position as plain data, and back."""

from shmres.loader.saved.state import from_state, restore_generators, to_state

__all__ = ["from_state", "restore_generators", "to_state"]
