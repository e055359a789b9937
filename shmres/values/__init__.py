"""What resources hold: dtypes, conversion, and the schemas of elements."""
