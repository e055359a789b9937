"""Worker processes, and what passes between them and their trainer."""
