"""The core of the loader."""
