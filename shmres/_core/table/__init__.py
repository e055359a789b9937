"""The core of both tables."""
