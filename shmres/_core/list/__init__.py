"""A list's body: building it, and reading it."""
