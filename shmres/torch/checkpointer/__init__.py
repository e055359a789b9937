"""Saving a trainer in one copy, and restoring it."""

from shmres.torch.checkpointer.checkpointer import Checkpointer

__all__ = ["Checkpointer"]
