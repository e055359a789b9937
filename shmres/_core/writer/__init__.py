"""The one copy that a save costs."""
