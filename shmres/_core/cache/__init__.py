"""A cache's body, steps, repair and calls."""
