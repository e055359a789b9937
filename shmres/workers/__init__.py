"""Processes that answer messages, and are replaced when they die. Their work is not known here."""
