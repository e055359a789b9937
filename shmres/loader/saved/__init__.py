"""A position as plain data, and back."""

from shmres.loader.saved.parts import Part
from shmres.loader.saved.state import from_state, restore_generators, to_state, to_state_alone

__all__ = ["Part", "from_state", "restore_generators", "to_state", "to_state_alone"]
