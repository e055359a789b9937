"""The core of a variable."""
