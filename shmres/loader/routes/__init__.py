"""The ways by which an epoch's batches reach the trainer."""
