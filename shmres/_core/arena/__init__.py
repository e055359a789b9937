"""Blocks of a file in memory, which one process lends to another."""
