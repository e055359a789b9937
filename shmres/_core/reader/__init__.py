"""The core of a reader."""
