"""Replay for reinforcement learning: actors add steps, and learners sample them."""

from shmres.replay.buffer import ReplayBuffer, ReplaySample

__all__ = ["ReplayBuffer", "ReplaySample"]
