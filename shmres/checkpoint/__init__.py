"""Checkpoints: resources in a file, which outlasts a reboot."""

from shmres.checkpoint.restoring import restore
from shmres.checkpoint.saving import save

__all__ = ["restore", "save"]
