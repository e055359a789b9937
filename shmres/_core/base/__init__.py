"""What every kind stands on: segments, tokens, the lock, waiting and checkpoints' streams."""
