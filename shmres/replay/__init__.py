"""Replay for reinforcement learning: actors add steps, and learners sample them."""

from shmres.replay import kind as kind  # which defines the kind
from shmres.replay.buffer import ReplayBuffer, ReplaySample

__all__ = ["ReplayBuffer", "ReplaySample"]
