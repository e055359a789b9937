"""Elements in shared memory: their cells, and copying values in and out."""
