"""The core of the replay buffer."""
