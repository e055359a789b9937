"""The core of both queues."""
