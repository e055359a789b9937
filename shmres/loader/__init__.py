"""Batches from worker processes that may be killed, resumable and shared between ranks."""

from shmres.loader.loader import Loader

__all__ = ["Loader"]
